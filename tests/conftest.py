import os

import hypothesis
import pytest
import torch

import dualpath
from dualpath import architectures, dispatch
from support import DEVICE, HAS_GPU

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40 if HAS_GPU else 12,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run in parallel


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _clean_state(monkeypatch):
    kept = ("DUALPATH_CACHE_DIR", "DUALPATH_ARCH") if HAS_GPU else ("DUALPATH_CACHE_DIR",)
    for name in list(os.environ):
        if name.startswith("DUALPATH_") and name not in kept:
            monkeypatch.delenv(name)
    monkeypatch.setattr(dispatch, "_warned", set())
    torch.manual_seed(0)


@pytest.fixture
def allocations(monkeypatch):
    """Fills every output and workspace with FF bytes, since fresh memory hides faults."""
    new_empty, made = torch.Tensor.new_empty, []

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        tensor.view(-1).view(torch.uint8).fill_(0xFF)
        made[:] = [tensor]
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    return made


def _forced(name):
    if name == "cute" and architectures.of(DEVICE).family is not architectures.HOPPER:
        pytest.skip("the CuTe kernel needs a Hopper GPU")
    with dualpath.force(name):
        yield name


@pytest.fixture(params=["cute", "triton", "reference"])
def path(request, allocations):
    yield from _forced(request.param)


@pytest.fixture(params=["cute", "triton"])
def kernel_path(request):
    yield from _forced(request.param)


@pytest.fixture
def pretend(monkeypatch):
    """`pretend("sm_90")` makes the dispatcher take any tensor's device for that GPU."""
    monkeypatch.delenv("DUALPATH_ARCH", raising=False)
    return lambda name: monkeypatch.setattr(
        architectures, "of", lambda _: architectures.named(name)
    )
