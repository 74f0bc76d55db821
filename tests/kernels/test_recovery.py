"""A failure that has nothing to do with a kernel doesn't put that kernel out of use."""

import pytest

from tests.support import python

pytestmark = pytest.mark.gpu

_CALL = """
import contextlib, torch, dualpath
x = torch.randn(64, 256, device="cuda").bfloat16()
def check():
    assert torch.equal(dualpath.activation(x, "relu"), x.relu())
"""
_FAILED_CAPTURE = """
with contextlib.suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph()):
    with contextlib.suppress(RuntimeError):
        torch.cuda.synchronize()
    dualpath.activation(x, "relu")
with contextlib.suppress(RuntimeError):  # This takes the error that the capture left behind.
    x.relu()
check()
"""


def test_a_failed_capture_during_the_first_launch():
    python("-c", _CALL + _FAILED_CAPTURE, DUALPATH_FORCE="cute")


def test_tritons_cache_is_cut_short_or_cannot_be_made(tmp_path):
    def warnings(folder):
        variables = {"DUALPATH_FORCE": "triton", "TRITON_CACHE_DIR": str(folder)}
        return python("-c", _CALL + "check(); check()", **variables).stderr

    assert "Triton's cache" not in warnings(tmp_path)
    entries = list(tmp_path.glob("*/*.json"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    for folder in (tmp_path, entries[0] / "cache"):
        assert warnings(folder).count(f"Triton's cache in {folder} is damaged") == 1
