"""Turns one run of a host function into a *plan*: straight-line Python that repeats its effects.

The function runs once on stand-ins for its tensors and numbers. Arithmetic on them becomes steps of
the plan, and each branch on them becomes a *guard*. The plan gives up if a guard fails, and
otherwise does just what the function would have done. So validation, support rules and launch code
stay ordinary code, and a plan can't accept an input that they would have treated differently.

Traced code keeps to three rules:

- `int(size)` ties the plan to that value. Use it for what picks a kernel, such as a head size, and
  never for a token count. `minimum` and `maximum` don't branch, and so serve counts better than
  `min` and `max`.
- It may call a tensor's methods. Anything else that takes a tensor, has an effect, or reads state
  that can change, goes in a function marked `replayed`.
- It compares tensors' identities with `same`, not `is`.
"""

import functools
import numbers
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from dualpath.formats import FORMATS
from dualpath.runtime import records, torch_private
from dualpath.runtime.program import Phase, Program
from dualpath.runtime.stand_ins import TracedNumber, TracedTensor

Record = TypeVar("Record")
Function = TypeVar("Function", bound=Callable[..., Any])

# Values of these types can't change, so comparing one is a sound guard.
CONSTANTS = (type(None), bool, str, torch.dtype, torch.device, numbers.Number, np.generic, *FORMATS)
_VIEWS = (".view", ".__getitem__", ".transpose", ".as_strided")
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Stopped(BaseException):
    """Ends a trace. The function then runs on its real arguments."""

    def __init__(self, lasting: bool) -> None:
        self.lasting = lasting


class _Active(threading.local):
    trace: "Trace | None" = None


active = _Active()


def stop() -> None:
    """Every call that gets this far runs without a plan. Outside a trace, this does nothing."""
    if active.trace is not None:
        raise Stopped(lasting=True)


def postpone() -> None:
    """This call runs without a plan, and the next one like it is traced again."""
    if active.trace is not None:
        raise Stopped(lasting=False)


def resume_from(args: Record, function: Callable[..., Any]) -> Record:
    """If the trace ends early, `function` runs on these arguments, in place of the traced call.

    So what led to them, such as drawing a random seed, doesn't happen twice.
    """
    if active.trace is not None:
        active.trace.resumed = function, args
    return args


def replayed(function: Function) -> Function:
    """Marks a function that a plan calls each time, on real values, instead of tracing into it.

    It either has an effect, and always returns None or a tensor, or only reads some state.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = active.trace
        if trace is None:
            return function(*args, **kwargs)
        return trace.call(trace.program.constant(function), function, args, kwargs, effect=True)

    return cast(Function, call)


def inlined(run: Function) -> Function:
    """Marks a kernel's `run` as code that keeps to the rules above. Any other is `replayed`."""
    run.inlined = True  # type: ignore[attr-defined]
    return run


def same(first: Tensor | None, second: Tensor | None) -> bool:
    if isinstance(first, TracedTensor) and isinstance(second, TracedTensor):
        return first is second or first.owner.test("{} is {}", operator.is_, first, second)
    return first is second


def minimum(first: int, second: int) -> int:
    return _pick("{0} if {0} < {1} else {1}", min, first, second)


def maximum(first: int, second: int) -> int:
    return _pick("{0} if {0} > {1} else {1}", max, first, second)


def _pick(code: str, choose: Callable[[Any, Any], Any], *operands: Any) -> Any:
    traced = [x for x in operands if isinstance(x, TracedNumber)]
    return traced[0].owner.compute(code, choose, *operands) if traced else choose(*operands)


class Trace:
    """Runs operations on real values, and writes the steps that repeat them into `program`."""

    def __init__(self) -> None:
        self.program = Program()
        self.in_call = False  # An error raised while it is set came from a call on real values.
        self.resumed: Any = None  # See `resume_from`.
        self._has_written = False
        self._known: dict[str, Any] = {}
        # A container that is passed on unchanged needn't be rebuilt.
        self._containers: dict[int, tuple[Any, str, Any]] = {}

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Traces `function`, whose result becomes the plan's. Returns the real result."""
        outer, active.trace = active.trace, self
        try:
            result = function(*args)
        finally:
            active.trace = outer
        self.program.finish(self.code(result))
        return self.real(result)

    def close(self) -> None:
        """Stand-ins refer back to the trace, and that cycle would keep the real tensors alive."""
        self.resumed = None
        self._known.clear()
        self._containers.clear()

    def take(self, record: Any, keyed: Sequence[int]) -> Any:
        """Stands in for the plan's argument. The plan's key holds the `keyed` fields' values."""
        names = self.program.unpack(self.program.argument, len(record))
        fields = [
            # 1 and True are the same key, but a string's equal is always a string.
            value
            if index in keyed and type(value) in (str, *FORMATS)
            else self._stand_in(name, value)
            for index, (name, value) in enumerate(zip(names, record, strict=True))
        ]
        return self._remember(record._make(fields), self.program.argument, record)

    def compute(self, code: str, function: Callable[..., Any], *operands: Any) -> Any:
        """The stand-in for a number that depends on nothing but `operands`."""
        code = code.format(*map(self.code, operands))
        if code not in self._known:
            value = function(*map(self.real, operands))
            self._known[code] = TracedNumber(self, self.program.assign(code, pure=True), value)
        return self._known[code]

    def test(self, code: str, function: Callable[..., Any], *operands: Any) -> bool:
        outcome = bool(function(*map(self.real, operands)))
        self.program.guard(code.format(*map(self.code, operands)), outcome)
        return outcome

    def read(self, code: str, value: Any) -> Any:
        """The stand-in for a fact about a tensor."""
        if code not in self._known:
            self._known[code] = self._stand_in(self.program.assign(code), value, typed=True)
        return self._known[code]

    def call(
        self, callee: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any], effect: bool
    ) -> Any:
        """A call without an `effect` is left out of the plan if nothing uses its result."""
        code, value = self._run_call(callee, function, args, kwargs)
        if effect and (value is None or callee.endswith("_")):
            self._has_written = True
        if effect and value is None:
            self.program.assign(code, effect=True, phase=Phase.ACT)
            return None
        if not isinstance(value, Tensor):
            return self.read(code, value)
        # A copy must come after whatever wrote to its source.
        late = effect or (self._has_written and not callee.endswith(_VIEWS))
        name = self.program.assign(code, effect=effect, phase=Phase.ACT if late else Phase.CHECK)
        return self._stand_in(name, value, typed=True)

    def allocate(
        self, like: TracedTensor, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype
    ) -> Tensor:
        # New tuples are needed: a tensor's own shape would stand for its `torch.Size`.
        layout = (*shape,), (*strides,)
        function, args, kwargs = Tensor.new_empty_strided, (like, *layout), {"dtype": dtype}
        if quick := getattr(torch_private, f"empty_strided_{like.device.type}", None):
            function, args, kwargs = quick, (*layout, dtype), {}  # type: ignore[assignment]
        code, value = self._run_call(self.program.constant(function), function, args, kwargs)
        name = self.program.assign(code, phase=Phase.ALLOCATE)
        facts = {"shape": layout[0], "stride()": layout[1], "dtype": dtype, "device": like.device}
        facts |= {"is_neg()": False, "requires_grad": False}
        self._known |= {f"{name}.{fact}": known for fact, known in facts.items()}
        return TracedTensor.of(self, name, value)

    def transpose(self, tensor: TracedTensor, first: int, second: int) -> Tensor:
        callee = f"{tensor.variable}.transpose"
        view = self.call(callee, tensor.value.transpose, [first, second], {}, effect=False)
        layout = [[*tensor.shape], [*tensor.stride()]]
        for sizes in layout:
            sizes[first], sizes[second] = sizes[second], sizes[first]
        return self._with_layout(view, tensor, *map(tuple, layout))

    def as_strided(
        self, tensor: TracedTensor, shape: Sequence[Any], strides: Sequence[Any]
    ) -> Tensor:
        callee, layout = f"{tensor.variable}.as_strided", [(*shape,), (*strides,)]
        view = self.call(callee, tensor.value.as_strided, layout, {}, effect=False)
        return self._with_layout(view, tensor, *layout)

    def _with_layout(self, view: Any, base: Tensor, shape: Any, strides: Any) -> Tensor:
        """A plan that only reads a view's layout and address never makes it."""
        facts = {"shape": shape, "stride()": strides, "dtype": base.dtype, "device": base.device}
        facts |= {"data_ptr()": base.data_ptr(), "is_neg()": base.is_neg()}
        self._known |= {f"{view.variable}.{fact}": known for fact, known in facts.items()}
        return cast(Tensor, view)

    def code(self, value: Any) -> str:
        """An expression for `value`, which may hold stand-ins."""
        if isinstance(value, (TracedNumber, TracedTensor)):
            return value.variable
        if id(value) in self._containers:
            return self._containers[id(value)][1]
        if not _holds_stand_in(value):
            return self.program.constant(value)
        items, kind = "".join(f"{self.code(x)}, " for x in _items(value)), type(value)
        if kind in (tuple, list):
            return f"({items})" if kind is tuple else f"[{items}]"
        if isinstance(value, tuple):
            return (
                f"{self.program.constant(tuple.__new__)}({self.program.constant(kind)}, ({items}))"
            )
        return f"{self.program.constant(kind)}({items})"

    def real(self, value: Any) -> Any:
        if isinstance(value, (TracedNumber, TracedTensor)):
            return value.value
        if id(value) in self._containers:
            return self._containers[id(value)][2]
        return (
            _rebuilt(value, list(map(self.real, _items(value))))
            if _holds_stand_in(value)
            else value
        )

    def _run_call(
        self, callee: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[str, Any]:
        """The call's code, and its result on the real values."""
        listed = [*map(self.code, args), *(f"{key}={self.code(x)}" for key, x in kwargs.items())]
        active.trace, self.in_call = None, True
        try:
            value = function(*map(self.real, args), **{k: self.real(x) for k, x in kwargs.items()})
        finally:
            active.trace = self
        self.in_call = False
        return f"{callee}({', '.join(listed)})", value

    def _stand_in(self, name: str, value: Any, typed: bool = False) -> Any:
        """For the variable `name`. With `typed`, its type is known to be the same each time."""
        kind, program = type(value), self.program
        if value is None or kind in (bool, torch.dtype):
            program.guard(f"{name} is {program.constant(value)}")
            return value
        if not typed:
            program.guard(f"type({name}) is {program.constant(kind)}")
        if kind in (int, float):
            return TracedNumber(self, name, value)
        if kind in PLAIN_TENSORS:
            return TracedTensor.of(self, name, value)
        if isinstance(value, CONSTANTS):
            known = program.constant(value)
            # Comparing two formats runs Python code, and they are usually the same object.
            program.guard(f"{name} is {known} or " * (kind in FORMATS) + f"{name} == {known}")
            return value
        if kind in (tuple, list, torch.Size) or (
            isinstance(value, tuple) and records.field_names(kind)
        ):
            names = program.unpack(name, len(value))
        elif records.field_names(kind):
            names = [program.assign(f"{name}.{field}") for field in records.field_names(kind)]
        else:
            raise Stopped(lasting=True)
        items = [
            self._stand_in(n, x, kind is torch.Size)
            for n, x in zip(names, _items(value), strict=True)
        ]
        return self._remember(_rebuilt(value, items), name, value)

    def _remember(self, stand_in: Any, name: str, value: Any) -> Any:
        if stand_in != ():
            self._containers[id(stand_in)] = stand_in, name, value
        return stand_in


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return [getattr(value, name) for name in records.field_names(type(value))]


def _rebuilt(container: Any, items: list[Any]) -> Any:
    kind = tuple if type(container) is torch.Size else type(container)
    return kind(items) if kind in (tuple, list) else kind(*items)


def _holds_stand_in(value: Any) -> bool:
    stands_in = isinstance(value, (TracedNumber, TracedTensor))
    return stands_in or any(map(_holds_stand_in, _items(value)))
