"""The kernels and tiles of other GPUs, run by a Hopper GPU that plays them."""

import re

import pytest
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute

from dualpath import dispatch
from dualpath.cli.sweep import compare
from dualpath.cute_kernels.common import fp8, ptx
from dualpath.cute_kernels.jit import cache
from dualpath.runtime import architectures, registry
from dualpath.verify.draw import Draw
from tests.support import DEVICE, ROOT, sanitize
from tests.support.kernel_families import GPUS

# One of each set of instructions and table of tiles.
PLAYED = ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "gfx942"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", registry.OPS)
@pytest.mark.parametrize("gpu", PLAYED)
def test_random_calls_agree_on_every_path(play, gpu, name):
    play(gpu)
    op = registry.find(name)
    # The same call for each, so that parts with the same tiles share a compiled kernel.
    result = compare(op, gpu, op.checks.sample(Draw(name, DEVICE)))
    assert result.mismatch is None
    assert "triton" in result.errors
    assert not any("failed to" in reason for reason in result.skipped.values())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["quantize", "nvfp4"])
@pytest.mark.exhaustive
def test_quantizers_without_later_instructions_pass_memcheck(play, family):
    play("sm_80")
    sanitize("memcheck", family, "cute")


@cute.kernel
def _convert(address: Int64, e5m2: Constexpr):
    """Four words in. Out: their FP8 codes, those as two pairs of halves, and one more pair."""
    place = address + 16 * Int64(cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0])
    words = ptx.load_if(True, place, 16, fresh=True)
    # As in the kernels, each is a product, so that a NaN is the canonical one.
    floats = [ptx.multiply_toward_zero(ptx.reinterpret(word, Float32), 1.0) for word in words]
    halves = ptx.truncate_to_halves(floats[0], floats[3], Int32(0x0E000E00))
    decoded = fp8.pair_to_halves(words[0] >> 2, e5m2)
    scale = fp8.to_e4m3(ptx.magnitude(floats[1]))
    ptx.store_if(True, place, 16, [fp8.pack(floats, e5m2), scale, halves, decoded])


def entry_point(e5m2):
    @cute.jit
    def launch(address: Int64, blocks: Int32):
        _convert(address, e5m2).launch(grid=[blocks, 1, 1], block=[256, 1, 1])

    return launch, Int64(0), Int32(0)


@pytest.mark.gpu
@pytest.mark.parametrize("e5m2", [False, True])
def test_arithmetic_equals_the_fp8_instructions_for_every_float(play, e5m2):
    play("sm_80")
    targets = [architectures.named(name, present="sm_90") for name in ("sm_80", "sm_90")]
    kernels = [cache.compile_kernel(cache.Build(__name__, e5m2, target)) for target in targets]
    run, wrong = torch.arange(1 << 26, dtype=torch.int32, device=DEVICE), 0
    for first in range(-(1 << 31), 1 << 31, len(run)):
        results = [(run + first).view(-1, 4) for _ in kernels]
        for kernel, words in zip(kernels, results, strict=True):
            kernel(words.data_ptr(), len(words) // 256)
            decoded = words.view(torch.float16)[:, 6:]
            decoded.masked_fill_(decoded.isnan(), torch.nan)
        wrong += (results[0] != results[1]).sum(0)
    assert wrong.tolist() == [0] * 4


def support_table():
    """{(op, gpu): (kernel, evidence)} of the table in the docs."""
    text = (ROOT / "docs" / "gpus.md").read_text().split("## Support")[1].split("\n## ")[0]
    head, _, *rows = (line.strip("|").split("|") for line in text.splitlines() if line[:1] == "|")
    head, rows = head[1:], [row for row in rows if len(row) == len(head)]
    return {
        (op, gpu): re.fullmatch(r" `(\w+)` (\w) ", cell).groups()
        for ops, *cells in rows
        for op in re.findall(r"`(\w+)`", ops)
        for gpus, cell in zip(head, cells, strict=True)
        for gpu in re.findall(r"sm_\d+|gfx\w+", gpus)
    }


def test_the_legend_has_every_kind_of_evidence():
    legend = re.findall(r"^- \*\*(\w)\*\*: ", (ROOT / "docs" / "gpus.md").read_text(), re.MULTILINE)
    assert legend == [kind.value for kind in registry.Evidence]


def test_the_support_table_is_what_dispatch_does():
    table = support_table()
    assert set(table) == {(op, gpu) for op in registry.OPS for gpu in GPUS}
    for (name, gpu), (kernel, evidence) in table.items():
        op, arch = registry.find(name), architectures.named(gpu)
        call = dispatch.prepare(op, **op.checks.typical(torch.device("cpu")))
        chosen = dispatch.explain_on(arch, op, call)
        suffix = re.search(r"(_sm\d+)?$", chosen.kernel)[0]
        assert kernel == chosen.path + suffix, (name, gpu)
        # Hopper can't run Blackwell's conversions, or what the compiler makes for AMD.
        converts = not name.startswith(("merge", "moe"))
        unplayable = gpu == "gfx942" or (
            kernel == "cute" and arch.converts_microscaling and converts
        )
        possible = {"N"} if gpu == "sm_90" else {"C"} if unplayable else {"H"}
        if chosen.path == "cute" and (unplayable or kernel in ("cute_sm100", "cute_sm120")):
            possible = {"E"}
        if gpu in ("sm_100", "sm_103") and kernel == "cute_sm80":
            possible = {"E"}
        assert evidence in possible, (name, gpu)
        (entry,) = (each for each in op.kernels if each.name == chosen.kernel)
        assert entry.evidence[arch.family].value == evidence, (name, gpu)
