"""Every private torch call that the runtime makes, so that a new torch is checked in one place."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

# These allocate on the current device, as Inductor's code does, in a third of `new_empty`'s time.
empty_strided_cuda = guards._empty_strided_cuda  # type: ignore[attr-defined]
empty_strided_cpu = guards._empty_strided_cpu  # type: ignore[attr-defined]
# Builds without CUDA lack these two, and never call them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

# Unlike `torch.compiler.disable`, this decorator imports Dynamo only at the first call.
never_compiled = torch._disable_dynamo
any_autocast = torch._C._is_any_autocast_enabled
dispatch_modes = _get_current_dispatch_mode_stack
without_dispatch_modes = _disable_current_modes
single_level_autograd = enable_single_level_autograd_function
# A compiler traces with these in the place of plain tensors.
TRACED_TENSORS = (FakeTensor, FunctionalTensor)

_mode_count = torch._C._len_torch_dispatch_stack
is_transforming = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_TREES = "tree_manager_containers"


def is_watching() -> bool:
    """Whether a dispatch mode, `torch.func`, forward AD or the JIT tracer has to see each op."""
    return (
        bool(_mode_count() or is_transforming() or _jit_tracing()) or forward_ad._current_level >= 0
    )


def is_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor goes into a CUDA graph."""
    return tensor.is_cuda and torch._C._cuda_isCurrentStreamCapturing()


def is_in_inductor_pool(tensor: Tensor) -> bool:
    """Whether `mode="reduce-overhead"` is warming up or recording a graph on this tensor's device.

    Both run on a stream of their own, and allocate from a pool in which only outputs may survive.
    """
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not tensor.is_cuda:
        return False
    device = tensor.get_device()
    stream = current_stream(device)
    # A thread that neither imported the module nor runs a backward pass may lack its state.
    has_state = hasattr(trees.local, _TREES) or torch._C._is_key_in_tls(_TREES)
    manager = trees.get_manager(device, False) if stream and has_state else None
    return manager is not None and manager.stream.cuda_stream == stream


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's own memory, outside autograd. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


class GatheredParameter:
    """One of FSDP2's parameters. FSDP frees and refills the storage of one unsharded tensor."""

    def __init__(self, group: Any, parameter: Any) -> None:
        self._group, self._parameter = weakref.ref(group), weakref.ref(parameter)

    @staticmethod
    def all() -> "Iterator[tuple[Tensor, Tensor, GatheredParameter]]":
        """Those that have been gathered before, each after its sharded and unsharded tensors."""
        states = sys.modules.get("torch.distributed._composable_state")
        references = [] if states is None else list(states._module_state_mapping.values())
        for state in {reference() for reference in references}:
            groups = getattr(state, "_fsdp_param_groups", None)
            # Older versions of torch have one group at most.
            for group in groups or [getattr(state, "_fsdp_param_group", None)]:
                for each in getattr(group, "fsdp_params", ()):
                    if hasattr(each, "_unsharded_param") and hasattr(each, "free_unsharded_param"):
                        gathered = GatheredParameter(group, each)
                        yield each.sharded_param, each._unsharded_param, gathered

    def lasts_until_backward(self) -> bool:
        return not getattr(self._group(), "_reshard_after_forward", True)

    def on_free(self, callback: Callable[[], None]) -> None:
        """Replaces any earlier callback. FSDP has no hook for this, so this wraps its method."""
        reference: Any = self._parameter  # A cycle would delay freeing the parameter.

        def free() -> None:
            callback()
            parameter = reference()
            type(parameter).free_unsharded_param(parameter)

        reference().free_unsharded_param = free


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def process_group(name: Any) -> Any:
    """A torch op can't take a group, so it takes the group's name, as torch's collectives do."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def lower_storage_offsets() -> None:
    """Inductor reads a view's symbolic offset as 0, so an op would write to the wrong place.

    It has lowerings of this kind for sizes and strides, and none for the offset (pytorch#198068).
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def as_traced(_: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, as_traced)


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An autograd function whose `apply` is not routed through `torch.func`."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


@contextlib.contextmanager
def below_autograd(op: Any, keys: Any) -> Iterator[Callable[..., Any]]:
    """For an op's autograd kernel. It yields the op as the remaining dispatch keys run it."""
    with torch._C._AutoDispatchBelowAutograd():
        yield lambda *values: op.redispatch(keys & torch._C._after_autograd_keyset, *values)
