"""Quantizes a weight, `(N, K)` or `(G, N, K)`, for the forward GEMM and the input gradient's."""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import Format, QuantizedTensor, encoding_of
from dualpath.ops.grouped_gemm.api import grouped_gemm, quantized_weight_gradient
from dualpath.ops.quantize.api import quantize
from dualpath.ops.recipes import opaque, reuse
from dualpath.ops.recipes.table import RECIPES
from dualpath.runtime import torch_private
from dualpath.specs.buffers import GROUP_PADDING


class Weight(NamedTuple):
    """What a step keeps about a weight, beside the plain tensor that autograd saves.

    That tensor costs no memory to save, where a quantized copy would outlive FSDP's resharding.
    """

    recipe: str
    is_trained: bool
    # It is contiguous along N. Its transpose is then quantized, so that nothing is copied.
    by_column: bool
    given: QuantizedTensor | None  # The caller has already quantized it.

    @staticmethod
    def of(weight: Tensor | QuantizedTensor, recipe: str, is_trained: bool) -> "Weight":
        if isinstance(weight, QuantizedTensor):
            return Weight(recipe, False, False, weight)
        by_column = bool(weight.stride(-2) == 1 and weight.stride(-1) != 1)
        return Weight(recipe, is_trained, by_column, None)

    def looked_up(self, plain: Tensor | None, backward: bool) -> tuple["Weight", Tensor | None]:
        """This weight as one that is not trained: its kept copy, or else `plain`.

        Under a compiler it stays as it is, and is looked up when the graph runs.
        """
        if plain is None or not self.is_trained or type(plain) in torch_private.TRACED_TENSORS:
            return self, plain
        if backward:
            copy = reuse.for_backward(plain, self.recipe)
        else:
            both = RECIPES[self.recipe].weights.both
            copy = reuse.for_forward(plain, self.recipe, lambda: self._quantized(plain, both))
        return Weight(self.recipe, False, self.by_column, copy), None if copy else plain

    def forward(
        self,
        x: QuantizedTensor,
        plain: Tensor | None,
        offsets: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """`x @ weight.T + bias`."""
        weight, plain = self.looked_up(plain, backward=False)
        if weight.is_trained and plain is not None:
            gemm = opaque.WeightGemm(x, plain, offsets, bias, dtype, self.recipe, False)
            return _as_one_op(gemm)
        b = weight.operand(plain, self.by_column)
        return grouped_gemm(x, b, offsets, bias=bias, out_dtype=dtype, columnwise=self.by_column)

    def input_gradient(
        self, dy: QuantizedTensor, plain: Tensor | None, offsets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """`dy @ weight`."""
        (weight, plain), columnwise = self.looked_up(plain, backward=True), not self.by_column
        if weight.is_trained and plain is not None:
            gemm = opaque.WeightGemm(dy, plain, offsets, None, dtype, self.recipe, True)
            return _as_one_op(gemm)
        b = weight.operand(plain, columnwise)
        return grouped_gemm(dy, b, offsets, out_dtype=dtype, columnwise=columnwise)

    def gradient(self, dy: QuantizedTensor, x: QuantizedTensor, dtype: torch.dtype) -> Tensor:
        """`dy.T @ x` for each group, in the weight's own memory order."""
        if self.by_column:
            return quantized_weight_gradient(x, dy, out_dtype=dtype).mT
        return quantized_weight_gradient(dy, x, out_dtype=dtype)

    def operand(self, plain: Tensor | None, columnwise: bool) -> QuantizedTensor:
        if plain is None:
            assert self.given is not None
            return self.given
        return self._quantized(plain, RECIPES[self.recipe].weights.pick(not columnwise, columnwise))

    def _quantized(self, plain: Tensor, fmt: Format) -> QuantizedTensor:
        """No block, and no tensor scale, spans two experts."""
        stored = plain.mT if self.by_column else plain
        if stored.ndim == 3:
            groups, rows, _ = stored.shape
            # Groups also start each expert's scales on a tile, as the fast kernels need.
            if encoding_of(fmt).tensor_scale or rows % GROUP_PADDING:
                sizes = stored.new_full((groups,), rows, dtype=torch.int32)
                return quantize(stored.flatten(0, 1), fmt, group_sizes=sizes)
        return quantize(stored, fmt)


def plain_part(weight: Tensor | QuantizedTensor) -> Tensor | None:
    return weight if isinstance(weight, Tensor) else None


def _run_compiled(gemm: opaque.WeightGemm) -> Tensor:
    may_keep = not torch_private.is_in_inductor_pool(gemm.weight)
    weight = Weight.of(gemm.weight, gemm.recipe, is_trained=may_keep)
    if gemm.is_input_gradient:
        return weight.input_gradient(gemm.a, gemm.weight, gemm.offsets, gemm.out_dtype)
    return weight.forward(gemm.a, gemm.weight, gemm.offsets, gemm.bias, gemm.out_dtype)


_as_one_op = opaque.define(_run_compiled)
