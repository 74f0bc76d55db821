"""What the layers share in one of vLLM's steps."""

import dataclasses
from typing import NoReturn

from torch import Tensor

from dualpath.errors import UnsupportedError


@dataclasses.dataclass
class Step:
    """The tensors are vLLM's own buffers, so a captured graph follows what it writes there.

    vLLM's wrappers of a backend read and set these fields, by these names.
    """

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool = True


@dataclasses.dataclass
class LatentStep(Step):
    """To vLLM's MLA layer, a *decode* is a request that runs in the absorbed form.

    The other requests come last in the batch, and are prompts with nothing in the cache yet.
    """

    num_decodes: int = 0
    num_decode_tokens: int = 0

    @property
    def num_prefills(self) -> int:
        return self.seq_lens.shape[0] - self.num_decodes

    @property
    def decode(self) -> "LatentStep | None":
        return self if self.num_decodes else None

    @property
    def prefill(self) -> NoReturn:
        raise UnsupportedError(
            "dualpath's vLLM backend does not implement a model's own MLA prefill, only that of "
            "vLLM's MLAAttention layer; choose another attention backend"
        )
