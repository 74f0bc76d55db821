"""Triton accepts the source of every family of kernels. `scripts/test-old-triton` runs this.

What a kernel may say differs between Triton's versions, and its interpreter accepts more than any.
"""

import contextlib

import pytest
from triton.compiler.compiler import ASTSource
from triton.runtime.jit import JITFunction

from tests.support import offline
from tests.support.kernel_families import CALLS

pytestmark = [pytest.mark.offline, pytest.mark.matrix]


class Translated(Exception):
    """It ends a compile after the front end, since the later stages take ten times as long."""


@pytest.fixture
def translated(monkeypatch):
    kernels, make_ir, warmup = [], ASTSource.make_ir, JITFunction.warmup

    def translate(source, *args, **kwargs):
        make_ir(source, *args, **kwargs)
        kernels.append(source.name)
        raise Translated

    def front_end(kernel, *args, **kwargs):
        kernel.device_caches.clear()  # An earlier test may have compiled the same variant.
        with contextlib.suppress(Translated):
            warmup(kernel, *args, **kwargs)

    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setattr(ASTSource, "make_ir", translate)
    monkeypatch.setattr(JITFunction, "warmup", front_end)
    return kernels


# Blackwell's GEMMs have block-scaled MMAs, and so code of their own.
@pytest.mark.parametrize(
    ("family", "gpu"),
    [(x, "sm_90") for x in CALLS] + [(x, "sm_100") for x in CALLS if x.startswith("gemm")],
)
def test_the_source_translates(translated, family, gpu):
    name, given = CALLS[family]
    offline.triton_kernels(gpu, name, **given)
    assert translated
