"""The numbers and tensors that traced code sees in place of real ones."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

if TYPE_CHECKING:
    from dualpath.runtime.tracing import Trace


def _arithmetic(
    code: str, function: Callable[[Any, Any], Any], neutral: int | None = None
) -> tuple[Any, Any]:
    """The method for a binary operator, and its reflected form."""

    def method(self: "TracedNumber", other: Any) -> Any:
        if type(other) is int and other == neutral:
            return self
        return self.owner.compute(code, function, self, other)

    def reflected(self: "TracedNumber", other: Any) -> Any:
        if function in (operator.add, operator.mul):
            return method(self, other)
        return self.owner.compute(code, function, other, self)

    return method, reflected


def _comparison(code: str, function: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: self.owner.test(code, function, self, other)


class TracedNumber:
    """An int or a float. It can't be hashed, so that it never ends up in a cache."""

    def __init__(self, trace: "Trace", variable: str, value: float) -> None:
        self.owner, self.variable, self.value = trace, variable, value

    __add__, __radd__ = _arithmetic("{} + {}", operator.add, neutral=0)
    __sub__, __rsub__ = _arithmetic("{} - {}", operator.sub)
    __mul__, __rmul__ = _arithmetic("{} * {}", operator.mul, neutral=1)
    __floordiv__, __rfloordiv__ = _arithmetic("{} // {}", operator.floordiv, neutral=1)
    __mod__, __rmod__ = _arithmetic("{} % {}", operator.mod)
    __pow__, __rpow__ = _arithmetic("{} ** {}", operator.pow)
    __lshift__, __rlshift__ = _arithmetic("{} << {}", operator.lshift)
    __and__, __rand__ = _arithmetic("{} & {}", operator.and_)
    __or__, __ror__ = _arithmetic("{} | {}", operator.or_)
    __eq__ = _comparison("{} == {}", operator.eq)
    __ne__ = _comparison("{} != {}", operator.ne)
    __lt__ = _comparison("{} < {}", operator.lt)
    __le__ = _comparison("{} <= {}", operator.le)
    __gt__ = _comparison("{} > {}", operator.gt)
    __ge__ = _comparison("{} >= {}", operator.ge)

    def __neg__(self) -> Any:
        return self.owner.compute("-{}", operator.neg, self)

    def __bool__(self) -> bool:
        return self.owner.test("{}", bool, self)

    def __index__(self) -> int:
        return operator.index(self._pinned())  # type: ignore[arg-type]

    def __float__(self) -> float:
        return float(self._pinned())

    def __repr__(self) -> str:
        """Text is only for messages, so it needs no guard."""
        return repr(self.value)

    def _pinned(self) -> float:
        self.owner.program.pin(self.variable, self.value)
        return self.value


class TracedTensor(Tensor):
    """It is a `Tensor` only for `isinstance`. Attributes and methods go to the real one."""

    owner: "Trace"
    variable: str
    value: Tensor

    @staticmethod
    def of(trace: "Trace", variable: str, value: Tensor) -> "TracedTensor":
        stand_in = Tensor._make_subclass(TracedTensor, torch.empty(0, device="meta"))
        stand_in.owner, stand_in.variable, stand_in.value = trace, variable, value
        return stand_in

    def __getattribute__(self, name: str) -> Any:
        if name in _DERIVED:
            return _DERIVED[name](self)
        if name in _OWN or name.startswith("__"):
            return object.__getattribute__(self, name)
        code, found = f"{self.variable}.{name}", getattr(self.value, name)
        if not callable(found):
            return self.owner.read(code, found)
        # By torch's convention, a method that writes to its tensor ends in an underscore.
        return lambda *args, **kwargs: self.owner.call(code, found, args, kwargs, name[-1] == "_")

    def __getitem__(self, index: Any) -> Any:
        code = f"{self.variable}.__getitem__"
        return self.owner.call(code, self.value.__getitem__, [index], {}, effect=False)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.value)

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise TypeError(f"traced code called {function}; do that in a function marked `replayed`")

    def stride(self, dim: int | None = None) -> Any:
        strides = self.owner.read(f"{self.variable}.stride()", torch.Size(self.value.stride()))
        return strides if dim is None else strides[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def transpose(self, first: int, second: int) -> Tensor:
        return self.owner.transpose(self, first, second)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:  # type: ignore[override]
        return self.owner.as_strided(self, shape, strides)

    def new_empty(self, shape: Sequence[int], *, dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return self.new_empty_strided(shape, strides, dtype=dtype)

    def new_empty_strided(  # type: ignore[override]
        self, shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self.owner.allocate(self, shape, strides, dtype or self.dtype)


_OWN = {"owner", "variable", "value", "stride", "numel", "transpose"}
_OWN |= {"as_strided", "new_empty", "new_empty_strided"}
# These follow from facts that a plan reads anyway.
_DERIVED: dict[str, Callable[[Tensor], Any]] = {
    "ndim": lambda tensor: len(tensor.shape),
    "itemsize": lambda tensor: tensor.dtype.itemsize,
    "is_cuda": lambda tensor: tensor.device.type == "cuda",
    "is_meta": lambda tensor: tensor.device.type == "meta",
}
