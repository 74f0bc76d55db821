import contextlib
import gc
import os

import hypothesis
import pytest
import torch
from filelock import FileLock

import dualpath
from dualpath.cute_kernels.jit.support import WARP_MMA_FAMILIES
from dualpath.runtime import architectures, notices, registry
from dualpath.verify import first_use
from tests.support import ALLOCATORS, DEVICE, HAS_GPU, forget_plans, replace_kernels
from tests.support.limits import known_limit
from tests.support.paths import forced
from tests.support.ranks import Ranks

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40 if HAS_GPU else 5,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests run in parallel.


# Nearly every case compiles a kernel of its own, so a GPU takes this many of a test's cases on each
# path by default. The others count as exhaustive.
_CASES_ON_A_GPU = 2


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if not HAS_GPU:
        return
    cases = {}
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        path = given.get("path", given.get("kernel_path"))
        if path == "reference" or item.get_closest_marker("offline"):
            item.add_marker("exhaustive")  # A machine without a GPU runs these.
        elif not item.get_closest_marker("exhaustive"):
            cases.setdefault((item.path, item.originalname, path), []).append(item)
    for each in cases.values():
        kept = {i * (len(each) - 1) // (_CASES_ON_A_GPU - 1) for i in range(_CASES_ON_A_GPU)}
        for index in set(range(len(each))) - kept:
            each[index].add_marker("exhaustive")


def pytest_collection_finish():
    """Each full collection would otherwise spend half a second on modules and test items."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """Workers share the GPU's memory."""
    result = yield
    if HAS_GPU and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 27:
        torch.cuda.empty_cache()
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (dualpath.UnsupportedError, AssertionError) as error:  # A subprocess gives the latter.
        limit = known_limit(error)
        if not limit or "cute" not in (item.funcargs.get(x) for x in ("path", "kernel_path")):
            raise
        pytest.skip(limit)


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """Planted faults and stand-in kernels must leave no verdict in the real cache."""
    monkeypatch.setattr(first_use, "objections", lambda *_: ())


@pytest.fixture(autouse=True)
def _clean_state(monkeypatch):
    kept = ("DUALPATH_CACHE_DIR", "DUALPATH_ARCH") if HAS_GPU else ("DUALPATH_CACHE_DIR",)
    for name in list(os.environ):
        if name.startswith("DUALPATH_") and name not in kept:
            monkeypatch.delenv(name)
    monkeypatch.setattr(notices, "_warned", set())
    forget_plans(monkeypatch)
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture
def allocations(monkeypatch):
    """Fills every output and workspace with FF bytes, since fresh memory hides faults."""
    made = []

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            dense = tensor if tensor.is_contiguous() else tensor.mT
            dense.view(-1).view(torch.uint8).fill_(0xFF)
            made[:] = [tensor]
            return tensor

        return poisoned

    for owner, name in ALLOCATORS:
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
    return made


@pytest.fixture
def gigabytes(tmp_path_factory):
    """Workers share one GPU, so only one at a time may fill it, and none may keep the memory."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "gigabytes.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank opens a context on the one GPU, so there workers take turns."""
    turn = FileLock(tmp_path_factory.getbasetemp().parent / "ranks.lock")
    with turn if HAS_GPU else contextlib.nullcontext():
        started = Ranks(tmp_path_factory.mktemp("ranks"))
        yield started
        started.stop()


@pytest.fixture(params=["cute", "triton", "reference"])
def path(request, allocations):
    yield from forced(request)


@pytest.fixture(params=["cute", "triton"])
def kernel_path(request):
    yield from forced(request)


@pytest.fixture
def general_kernels(monkeypatch):
    """Small decodes then take the attention kernel that a prefill would."""
    for op in map(registry.find, ("varlen_attention", "attention")):
        others = [kernel for kernel in op.kernels if kernel.name != "cute_attention_decode"]
        replace_kernels(monkeypatch, op, others)


@pytest.fixture
def pretend(monkeypatch):
    """`pretend("sm_90")` makes the dispatcher take any tensor's device for that GPU."""
    monkeypatch.delenv("DUALPATH_ARCH", raising=False)

    def switch(name):
        monkeypatch.setattr(architectures, "of", lambda _: architectures.named(name))
        forget_plans(monkeypatch)

    return switch


@pytest.fixture
def play(monkeypatch):
    """`play("sm_80")` has a Hopper GPU run that part's kernels."""
    if architectures.real(DEVICE).family is not architectures.HOPPER:
        pytest.skip("it has a Hopper GPU play another")
    return lambda name: monkeypatch.setenv("DUALPATH_ARCH", name)


@pytest.fixture
def warp_mma(monkeypatch, allocations):
    """Forces the warp-MMA kernels, on a GPU of theirs or on Hopper."""
    family = architectures.real(DEVICE).family
    if family is architectures.HOPPER:
        monkeypatch.setenv("DUALPATH_ARCH", "sm_120")
    elif family not in WARP_MMA_FAMILIES:
        pytest.skip("needs an sm_8x, sm_90 or sm_12x GPU")
    with dualpath.force("cute"):
        yield
