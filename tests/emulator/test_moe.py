"""The layer for many tokens on the emulator. Cases with the same options share a kernel."""

import functools
from unittest import mock

import pytest
import torch

from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.cute_kernels.grouped_gemm.moe.common import launch
from tests.emulator import SCHEDULES, emulated
from tests.emulator.cases import WITHOUT_GPU, sliced
from tests.support.moe import GPT_OSS, Layer

pytestmark = WITHOUT_GPU


def forward(**options):
    Layer.of(**{"tokens": 110, "experts": 3} | options).check()


def both(names=None, **options):
    layer = Layer.of(**{"tokens": 110, "experts": 3} | options)
    layer.check_gradients(*[names] * bool(names))


def ids_of(sizes):
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return {"ids": ids[torch.randperm(len(ids)), None], "tokens": len(ids), "top_k": 1}


def every_width():
    """The halves of these tiles take each MMA width, and one half is empty."""
    sizes = [9, 100, 150, 190, 220, 256]
    both(**ids_of(sizes), experts=len(sizes), hidden=72, inner=24)


def many_experts():
    """There are more experts than the routing has threads, and a chunk takes several turns."""
    ids = torch.tensor([0, 255, 256, 299, 300, 2**32])[torch.randint(6, (120, 5))]
    with mock.patch.object(launch, "MOST_CHUNKS", 2):
        both(("expert_weights",), ids=ids, tokens=120, top_k=5, experts=300, hidden=8, inner=8)


def strided():
    layer = Layer.of(tokens=110, experts=3, hidden=64, inner=88)
    for name in ("expert_ids", "expert_weights"):
        layer.given[name] = layer.given[name].T.contiguous().T
    layer.given["x"] = layer.given["x"].repeat(1, 2)[:, 64:]
    out = torch.full((110, 72), torch.nan, dtype=torch.bfloat16)
    layer.run(out=out[:, 8:])
    layer.verify(out[:, 8:])
    assert out[:, :8].isnan().all()


_TRANSPOSED = {"weights": "columns", "dtype": torch.float16, "id_dtype": torch.int32}
CASES = {
    "forward": functools.partial(forward, hidden=328, inner=136),
    "gradients": functools.partial(both, tokens=330, hidden=328, inner=136),
    "every width": every_width,
    "long": functools.partial(
        both, experts=2, tokens=130, ids="one", top_k=1, hidden=1096, inner=8
    ),
    "no real choice": functools.partial(both, ids="none"),
    "frozen": functools.partial(both, ("x",), weight_dtype=torch.float16),
    "many experts": many_experts,
    "strided": strided,
    "gpt-oss": functools.partial(both, hidden=72, inner=264, **_TRANSPOSED, **GPT_OSS),
    "runs of 32": functools.partial(both, inner=160, interleave=32, activation="situ_glu"),
    "runs of 128": functools.partial(forward, inner=256, interleave=128, activation="reglu"),
    "mxfp4": functools.partial(forward, hidden=480, inner=160, weights=MXFP4(), **GPT_OSS),
    "nvfp4": functools.partial(
        forward, hidden=288, inner=160, weights=(NVFP4(swizzle=True), MXFP8()), activation="geglu"
    ),
    "block fp8": functools.partial(forward, hidden=288, inner=160, weights=BlockFP8((128, 128))),
}


# Most builds of the warp-MMA layer serve several cases, so each has one GPU.
_ON_SM120 = "gpt-oss", "runs of 128", "nvfp4"
_RUNS = [
    *(f"sm_90 {name}" for name in CASES),
    *(f"sm_{120 if name in _ON_SM120 else 80} {name}" for name in CASES),
    "sm_100 gradients",
    "sm_100 mxfp4",
]


@pytest.mark.parametrize("run", sliced(_RUNS, ["sm_90 forward"]))
@pytest.mark.parametrize("schedule", sliced(SCHEDULES, ["late"]))
def test_case(run, schedule):
    gpu, name = run.split(" ", 1)
    with emulated(gpu, multiprocessors=2, schedule=schedule) as device:
        CASES[name]()
    assert any("moe_gate" in each.kernel.name for each in device.launches)
