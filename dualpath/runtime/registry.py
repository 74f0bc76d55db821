"""How an op is declared, and the table of all ops.

An op has three records, each a named tuple:

- Its *arguments* are those of its public function. The torch schema, the saved tensors, the plan
  key and the mismatch dump all follow from their fields.
- Its *call* is what the kernels take, and has a `device`. It may be the same record.
- Its *outputs* are tensors, or None where one was not asked for.
"""

import enum
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime import records
from dualpath.runtime.architectures import Architecture, Family
from dualpath.runtime.schema import Schema
from dualpath.verify.comparison import Difference, Result
from dualpath.verify.draw import Draw


class OnDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


Args = TypeVar("Args")
Call = TypeVar("Call", bound=OnDevice)
Outputs = TypeVar("Outputs")


def _unchanged(value: Any) -> Any:
    return value


def _as_made(made: Any, call: Any) -> Any:
    return made


class Evidence(enum.Enum):
    """How much is known about a kernel on a GPU family. The values are the support table's."""

    NATIVE = "N"
    PLAYED = "H"  # It ran on Hopper under that family's limits.
    EMULATED = "E"  # It ran on a PTX emulator, and never on the part.
    COMPILED = "C"


@dataclass(frozen=True)
class Workloads(Generic[Call]):
    """The calls on made-up values that a kernel is tried on in a child process.

    Attributes:
        makers: Each makes a workload that is like the user's call, and sized for the GPU. They
            read that call's shapes and options alone, and run in this order.
        timed: The names of the workloads on which the kernel is timed against Triton.
        closest: It names the timed workload whose outcome decides a call. Plans are traced from it.
        conform: It gives a workload the options of the user's call. It is used if the workload
            would otherwise have another `Kernel.build`, so only some kernels need one.
    """

    makers: Mapping[str, Callable[[Call, Architecture], Call]]
    timed: Collection[str]
    closest: Callable[[Call], str]
    conform: Callable[[Call, Call], Call] = _as_made


def _is_available() -> None:
    return None


def _is_awake(device: torch.device) -> bool:
    return False


@dataclass(frozen=True)
class Kernel(Generic[Call, Outputs]):
    """One implementation of an op.

    Attributes:
        objections: The support rule. It returns the reasons why the kernel can't take a call, and
            reads no tensor's values.
        evidence: `auto` takes a CuTe kernel that hasn't run natively only after a first-use check.
        unavailable: It returns why the toolchain can't be used here, and may import the toolchain.
        is_dormant: Whether a call on that device, which is only explained, must not import it.
        mma: If given, only GPUs with this kind of MMA instruction list the kernel at all.
        build: It names the compiled CuTe kernel that would serve a call.
        builds: It names all that a call may need at any size, where that is more than `build`.
        slower: It returns why Triton is faster on a call, or None. `auto` then takes Triton.
        may_hang: False if its threads never wait on a pipeline or a counter. Such a kernel is
            checked in the user's process, whatever its evidence.
        workloads: An emulated kernel that may hang needs these. It is pickled for the child
            process, so none of its functions may be a lambda.
    """

    path: str
    name: str
    objections: Callable[[Architecture, Call], Sequence[str]]
    run: Callable[[Architecture, Call, Outputs], None]
    evidence: Mapping[Family, Evidence] = field(default_factory=dict)
    unavailable: Callable[[], str | None] = _is_available
    is_dormant: Callable[[torch.device], bool] = _is_awake
    mma: str | None = None
    build: Callable[[Architecture, Call], Build] | None = None
    builds: Callable[[Architecture, Call], Sequence[Build]] | None = None
    slower: Callable[[Call], str | None] | None = None
    may_hang: bool = True
    workloads: Workloads[Call] | None = None

    def is_listed(self, arch: Architecture) -> bool:
        return self.mma in (None, arch.family.mma)

    def needs_first_use_check(self, arch: Architecture) -> bool:
        return self.path == "cute" and self.evidence.get(arch.family) is not Evidence.NATIVE

    def needs_isolation(self, arch: Architecture) -> bool:
        """Whether its first-use check runs in a child process."""
        emulated = self.evidence.get(arch.family) is Evidence.EMULATED
        return emulated and self.may_hang and self.path == "cute"

    def every_build(self, arch: Architecture, call: Call) -> Sequence[Build]:
        if self.builds is not None:
            return self.builds(arch, call)
        return [] if self.build is None else [self.build(arch, call)]


@dataclass(frozen=True)
class Gradient(Generic[Args, Outputs]):
    """How an op is differentiated.

    Attributes:
        inputs: The paths of the tensors that get a gradient.
        backward: It takes the arguments, the saved outputs, the outputs' gradients and the paths
            that need a gradient. It returns gradients by path.
        saved_outputs: The outputs that `backward` needs. Each maps to the flag that makes the op
            compute it, or to None if the op always does.
        saves_inputs: If false, `backward` gets None in place of every input tensor.
        unsaved: The paths of single inputs for which it gets None.
        applies: Whether a call is differentiable at all. Quantized results are not.
    """

    inputs: Collection[str]
    backward: Callable[[Args, Outputs, Outputs, Collection[str]], Mapping[str, Tensor | None]]
    saved_outputs: Mapping[str, str | None] = field(default_factory=dict)
    saves_inputs: bool = True
    applies: Callable[[Args], bool] = lambda _: True
    unsaved: Collection[str] = ()


class Split(NamedTuple):
    """One way to divide a call among ranks with no communication.

    Attributes:
        inputs: The axis that each tensor is sharded along, by path. The others are replicated.
        outputs: The axis that each output is sharded along, or "sum" or "max" if each rank has a
            partial result.
        multiple: Each rank's share of the first input's axis must be a multiple of this, and every
            input must divide evenly. With 0, any shares will do.
        localize: It finishes a rank's arguments, given the rank's index and the number of shares.
    """

    inputs: Mapping[str, int]
    outputs: Mapping[str, int | str]
    multiple: int = 1
    localize: Callable[[Any, int, int], Any] | None = None


@dataclass(frozen=True)
class Checks(Generic[Call]):
    """What debug mode, the first-use check and `dualpath compare` need from an op.

    Attributes:
        differences: The tolerance. It says for each output how two results differ.
        typical: It makes the public arguments of a small, ordinary call.
        sample: It makes random public arguments.
        variants: Fixed options for `sample` that reach every feature of the kernels, usual first.
        values: It reads tensors on the host, and raises ValueError for a value that kernels clamp.
        miniature: It makes a small call on made-up values that has the same `Kernel.build`.
            The first-use check runs it, so no op can do without one.
    """

    differences: Callable[[Call, Result, Result], list[Difference]]
    typical: Callable[[torch.device], dict[str, Any]]
    sample: Callable[[Draw], dict[str, Any]]
    variants: Sequence[Mapping[str, Any]]
    values: Callable[[Call], None] = lambda _: None
    miniature: Callable[[Call], Call] = field(kw_only=True)


@dataclass(eq=False)
class Op(Generic[Args, Call, Outputs]):
    """The declaration of an op.

    Attributes:
        validate: It raises for bad arguments, and returns them in their fields' declared types.
        allocate: It makes the outputs. The torch op's fake is this function on fake tensors.
        kernels: The fastest comes first, so the reference is last.
        lower: It turns valid arguments into the call.
        prepare: It follows `validate`, on the user's side of the torch op, as drawing a seed must.
        writes: The field, if any, in which the caller may pass the buffer for the output of the
            same name.
        in_place: The input, if any, that the kernels let that buffer be.
        updates: The fields whose tensors every call changes. Each is also the output of its name.
        autocast: The fields that autocast applies to.
        flops: It counts floating-point operations for `FlopCounterMode`.
        splits: It lists the ways to shard a call on DTensors, best first.
        prepare_shards: It runs before a split is chosen.
        other_sizes: Where sizes pick among kernels, it resizes a call for each, to be precompiled.
    """

    function: Callable[..., Any]
    arguments: type[Args]
    outputs: type[Outputs]
    validate: Callable[[Args], Args]
    allocate: Callable[[Call], Outputs]
    kernels: Sequence[Kernel[Call, Outputs]]
    checks: Checks[Call]
    lower: Callable[[Args], Call] = _unchanged
    prepare: Callable[[Args], Args] = _unchanged
    writes: str | None = None
    in_place: str | None = None
    updates: tuple[str, ...] = ()
    gradient: Gradient[Args, Outputs] | None = None
    autocast: Callable[[Args], Sequence[str]] = lambda _: ()
    flops: Callable[[Call], int] | None = None
    splits: Callable[[Args], Sequence[Split]] = lambda _: ()
    prepare_shards: Callable[[Args], Args] = _unchanged
    other_sizes: Callable[[Call], Sequence[Call]] = lambda _: ()

    def __post_init__(self) -> None:
        self.name: str = self.function.__name__
        self.schema = Schema(self.arguments)
        self.written = (*self.updates, self.writes) if self.writes else self.updates

    @property
    def reference(self) -> Kernel[Call, Outputs]:
        return self.kernels[-1]

    def bind(self, /, *args: Any, **kwargs: Any) -> Args:
        """The validated record for these arguments of the public function."""
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        given = dict(zip(bound.arguments, bound.args, strict=False)) | bound.kwargs
        if given.pop("recipe", None) is not None:
            raise ValueError(f"with a recipe, {self.name} is several ops; name one of those")
        return self.validate(records.from_arguments(self.arguments, given))

    def buffer(self, record: object) -> Tensor | None:
        """The output buffer that the caller passed, if any."""
        return getattr(record, self.writes) if self.writes else None

    def buffers(self, record: object) -> dict[str, Tensor]:
        """Every tensor of the caller's that the op writes to, by field."""
        given = {name: getattr(record, name) for name in self.written}
        return {name: x for name, x in given.items() if isinstance(x, Tensor)}

    def copy_to_buffers(self, outputs: Any, buffers: Mapping[str, Tensor]) -> Any:
        copied = {name: x.copy_(getattr(outputs, name)) for name, x in buffers.items()}
        return outputs._replace(**copied)

    def is_in_place(self, call: Call) -> bool:
        buffer = self.buffer(call)
        if buffer is None or self.in_place is None:
            return False
        source = getattr(call, self.in_place)
        return bool(source.data_ptr() == buffer.data_ptr() and source.stride() == buffer.stride())

    def isolate(self, call: Any) -> Call:
        """The same call, writing to copies of the caller's buffers."""
        copies = {name: x.clone() for name, x in self.buffers(call).items()}
        if self.is_in_place(call):
            copies[str(self.in_place)] = copies[str(self.writes)]
        isolated: Call = call._replace(**copies) if copies else call
        return isolated


AnyOp = Op[Any, Any, Any]

OPS: dict[str, AnyOp] = {}
# Public functions that are no op, but call one. Each maps to a function of the same arguments that
# returns the op and its valid arguments, or raises ValueError if there is no single op.
WRAPPERS: dict[Callable[..., object], Callable[..., tuple[AnyOp, Any]]] = {}


def find(op: str | Callable[..., object]) -> AnyOp:
    for name, candidate in OPS.items():
        if op == name or op is candidate.function:
            return candidate
    raise ValueError(f"op is {op!r}; it must be one of {', '.join(OPS)}, or that function")


def resolve(op: str | Callable[..., object], /, *args: Any, **kwargs: Any) -> tuple[AnyOp, Any]:
    """The op that this call of a public function runs, and that op's valid arguments."""
    for function, unwrap in WRAPPERS.items():
        if op == function.__name__ or op is function:
            return unwrap(*args, **kwargs)
    found = find(op)
    return found, found.bind(*args, **kwargs)
