"""What the compiled attention kernels use, read on a machine with no GPU."""

import itertools

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.cute_kernels.attention.sm90.backward import config as backward_config
from dualpath.cute_kernels.attention.sm90.backward import launch as backward_launch
from dualpath.cute_kernels.attention.sm90.forward import config as config_sm90
from dualpath.cute_kernels.attention.sm90.forward import launch as launch_sm90
from dualpath.cute_kernels.attention.sm100 import config as config_sm100
from dualpath.cute_kernels.attention.sm100 import launch as launch_sm100
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime import architectures, registry
from dualpath.specs import attention_backward
from dualpath.specs.attention import Features
from dualpath.triton_kernels.attention import descriptors, tiles
from dualpath.triton_kernels.attention.launch import tiles_of
from tests.support import TUNED_HEAD_DIMS, offline, prefix
from tests.support.kernel_families import CALLS
from tests.support.quantize import E5M2

pytestmark = pytest.mark.offline


BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
PLAIN = {"dtype": BF16, "group": 1, "softcap": False}
CAPPED = {"dtype": FP16, "group": 8, "softcap": True}
FP8 = PLAIN | {"dtype": E4M3, "out_dtype": BF16}
MX = CAPPED | {"dtype": E5M2, "out_dtype": FP16, "microscaled": True}


def further(*values, spills=None):
    """A case that only `-m matrix` runs."""
    return pytest.param(*values, marks=[pytest.mark.matrix, *filter(None, [spills])])


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        ((128, 128), PLAIN),
        further((320, 264), CAPPED | {"page_size": 16}),
        ((128, 128), FP8 | {"group": 4, "page_size": 16, "out_dtype": E4M3}),
        ((128, 128), MX | {"softcap": False}),
        *(further((d, d), PLAIN | {"group": 8, "window": 128}) for d in (64, 128)),
        *(further(dims, PLAIN) for dims in ((64, 64), (192, 128), (512, 512))),
        *(further(dims, CAPPED) for dims in ((192, 192), (64, 256), (256, 256))),
        *(further(dims, CAPPED | {"page_size": 16}) for dims in ((64, 64), (128, 128))),
        *(further((d, d), PLAIN | {"group": 7}) for d in (80, 112, 128)),
        *(further(dims, CAPPED) for dims in ((112, 112), (192, 128))),
        further((192, 128), FP8),
        further((256, 256), FP8 | {"softcap": True}),
        further((256, 256), MX),
        further(
            (128, 128),
            MX,
            spills=pytest.mark.xfail(reason="with a softcap it spills about 100 bytes"),
        ),
    ],
    ids=str,
)
def test_hopper_kernel_has_no_spills_or_serialised_products(dims, options):
    config = config_sm90.choose(head_dim=dims[0], head_dim_v=dims[1], **options)
    code, _, spilled, shared = offline.cute_kernel(Build(launch_sm90.MODULE, config, SM90))
    assert config.tile_bytes <= max(shared) <= config.tile_bytes + 2048
    # With MXFP8's five warpgroups, a few counters and scales don't fit. The softmax must.
    assert spilled <= 64 * config.microscaled
    assert all(x in code for x in ("QGMMA" if config.fp8 else "HGMMA", "UTMALDG", "USETMAXREG"))
    # When ptxas gives up on a pipeline, it fences every wgmma instead of every GEMM.
    # Each kind of step has two GEMMs, and one more comes before and after them all.
    kinds_of_step = 1 + (config.q_stages > 1) + config.fp8
    assert code.count("WARPGROUP.ARRIVE") <= 2 * kinds_of_step + 2
    # In the main loop, which comes first, the softmax lies between the waits for QK and for PV.
    beneath_pv = code.split("gsb0, 0x1")[1].split("gsb0, 0x0")[0]
    instruction, scores_each = ("VIMNMX3", 2) if config.fp8 else ("MUFU.EX2", 1)
    assert scores_each * beneath_pv.count(instruction) >= config.tile_keys // 2 - 2
    assert "STL" not in beneath_pv


@pytest.mark.parametrize(
    ("dims", "plain"),
    [
        ((128, 128), True),
        further((192, 128), False),
        *(further(dims, True) for dims in ((64, 64), (96, 96), (192, 128), (256, 256), (64, 256))),
        *(further(dims, False) for dims in ((64, 64), (256, 256), (64, 128), (128, 128))),
    ],
    ids=str,
)
def test_hopper_backward_has_no_spills_or_serialised_products(dims, plain):
    variant = (1, False, False) if plain else (8, True, True)
    config = backward_config.choose(torch.bfloat16 if plain else torch.float16, *dims, *variant)
    code, _, spilled, shared = offline.cute_kernel(Build(backward_launch.MODULE, config, SM90))
    assert config.tile_bytes <= max(shared) <= config.tile_bytes + 2048
    assert not spilled
    assert 0 < 4 * code.count("WARPGROUP.ARRIVE") <= code.count("HGMMA")


@pytest.mark.parametrize(
    ("size", "keys", "options", "rounds_dq"),
    [
        (128, 2048, {}, True),
        (128, 2049, {}, False),
        (128, 9000, {"window": (1023, 0)}, True),
        (128, 9000, {"deterministic": True}, True),
        (128, 64, {"alibi_slopes": torch.ones(1)}, False),
        (256, 64, {}, False),
        (256, 64, {"deterministic": True}, True),
    ],
    ids=str,
)
def test_when_the_hopper_backward_kernel_rounds_dq_itself(size, keys, options, rounds_dq):
    q, k = (torch.ones(rows, 1, size, dtype=BF16) for rows in (1, keys))
    lengths = {f"seqlens_{x}": torch.tensor([rows]) for x, rows in (("q", 1), ("k", keys))}
    op = registry.find("varlen_attention_backward")
    call = dispatch.prepare(op, q, q, k, k, q, torch.ones(1, 1), **lengths, **options)
    build = backward_launch.build(SM90, call)
    assert build.config.rounds_dq == rounds_dq
    assert build in backward_launch.builds(SM90, call)


@pytest.mark.parametrize(
    ("dtype", "options", "warpgroups"),
    [(BF16, {}, 3), (BF16, {"window": (128, 0)}, 2), (BF16, {"softcap": 9.0}, 2), (FP16, {}, 2)],
    ids=str,
)
def test_when_the_hopper_backward_kernel_has_a_third_consumer(dtype, options, warpgroups):
    x, op = torch.ones(9, 1, 64, dtype=dtype), registry.find("varlen_attention_backward")
    given = {"cu_seqlens_q": torch.tensor([0, 9])} | options
    call = dispatch.prepare(op, x, x, x, x, x, torch.ones(1, 9), **given)
    assert backward_launch.configure(call).warpgroups == warpgroups


@pytest.mark.parametrize(
    ("tokens", "heads", "causal", "parts"),
    [
        (8192, (32, 8), True, 4),
        (8192, (32, 8), False, 1),
        (8192, (16, 16), True, 1),
        (2048, (32, 8), True, 2),
        (65536, (32, 8), True, 1),
    ],
)
def test_long_causal_work_tiles_of_grouped_heads_are_cut(tokens, heads, causal, parts):
    q, k = (torch.ones(1, 1, 8, dtype=BF16).expand(tokens, count, 8) for count in heads)
    given = {"cu_seqlens_q": torch.tensor([0, tokens]), "causal": causal}
    call = dispatch.prepare(registry.find("varlen_attention"), q, k, k, **given)
    assert attention_backward.query_parts(call, 128, 132) == parts


@pytest.mark.parametrize(
    ("name", "dtype", "first", "by_tma", "in_fp8"),
    [
        ("sm_90", E4M3, 0, True, True),
        further("sm_90", BF16, 0, True, False),
        further("sm_90", E4M3, 1, False, True),
        further("sm_89", E4M3, 0, False, False),
    ],
    ids=str,
)
def test_triton_loads_by_tma_and_multiplies_in_fp8_on_hopper(name, dtype, first, by_tma, in_fp8):
    x = torch.ones(16, 2, 144).to(dtype)[..., first : first + 128]
    descales = {f"{each}_descale": torch.ones(1) for each in "qkv" * (dtype == E4M3)}
    given = dict.fromkeys("qkv", x) | {"cu_seqlens_q": torch.tensor([0, 16])} | descales
    code = offline.triton_kernels(name, **given)[1].asm["ptx"]
    assert ("cp.async.bulk.tensor" in code) == by_tma
    assert (".e4m3.e4m3" in code) == in_fp8


@pytest.mark.parametrize(("size", "described"), [(136, False), (192, False), (200, True)])
def test_no_box_of_tritons_lies_wholly_outside_the_features(size, described):
    assert descriptors.can_describe(torch.ones(9, 2, size, dtype=BF16), 256) == described


@pytest.mark.matrix
@pytest.mark.parametrize("feature", Features._fields)
@pytest.mark.parametrize("size", [64, 128])
def test_hopper_kernels_spill_only_once_a_work_tile_with_a_feature(size, feature):
    common, features = (BF16, size, size, 4, False), Features(**{feature: True})
    for module, config in (
        (launch_sm90.MODULE, config_sm90.choose(*common, features=features)),
        (backward_launch.MODULE, backward_config.choose(*common, False, features)),
    ):
        code, _, spilled, _ = offline.cute_kernel(Build(module, config, SM90))
        assert spilled <= 48
        assert "LDL" not in code.split("gsb0, 0x1")[1].split("gsb0, 0x0")[0]


def test_every_hopper_configuration_fits_shared_memory():
    sizes, wide = range(8, 257, 8), range(8, 513, 8)
    configs = [config_sm90.choose(FP16, d, dv, 1, False) for d in wide for dv in wide]
    for d, dv, out_dtype, microscaled in itertools.product(
        sizes, sizes, [BF16, E4M3], [False, True]
    ):
        configs.append(config_sm90.choose(E4M3, d, dv, 1, False, out_dtype, microscaled))
    configs += [
        backward_config.choose(dtype, d, dv, 1, False, False)
        for dtype, d, dv in itertools.product([BF16, FP16], sizes, sizes)
    ]
    # The tests above hold `tile_bytes` to what compiled kernels ask for.
    sizes = [config.tile_bytes for config in configs]
    assert 32 << 10 <= min(sizes) <= max(sizes) <= architectures.HOPPER.shared_bytes - 1024


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("gpu", "dims", "options"),
    [
        *(("sm_100", dims, PLAIN) for dims in (*TUNED_HEAD_DIMS, (512, 512))),
        *(("sm_103", dims, CAPPED | {"page_size": 16}) for dims in (*TUNED_HEAD_DIMS, (512, 512))),
        *(("sm_100", (d, d), x) for d in (128, 256) for x in (FP8, MX)),
        ("sm_103", (128, 128), FP8 | {"group": 7, "page_size": 16, "out_dtype": E4M3}),
    ],
    ids=str,
)
def test_blackwell_kernel_has_no_spills(gpu, dims, options):
    defaults = {"out_dtype": options["dtype"], "microscaled": False, "page_size": 0}
    config = config_sm100.choose(head_dim=dims[0], head_dim_v=dims[1], **defaults | options)
    build = Build(launch_sm100.MODULE, config, architectures.named(gpu))
    code, _, spilled, shared = offline.cute_kernel(build, sass=False)
    assert config.tile_bytes <= max(shared) <= config.tile_bytes + 2048
    assert not spilled
    assert ("block_scale" in code) == config.microscaled


def test_every_blackwell_configuration_fits_shared_and_tensor_memory():
    kinds = [(FP16, FP16, False), *itertools.product([E4M3], [BF16, E4M3], [False, True])]
    for dtype, out_dtype, microscaled in kinds:
        sizes = range(16 // dtype.itemsize, 256 * dtype.itemsize + 1, 16 // dtype.itemsize)
        for dims in itertools.product(sizes, sizes):
            config = config_sm100.choose(dtype, *dims, 1, False, out_dtype, microscaled, 0)
            assert config.tile_bytes <= architectures.BLACKWELL.shared_bytes - 2048
            assert config.warpgroups * config.slices_per_pass + microscaled <= 2
            assert 4 * config.scale_atoms <= 128
            assert config.tile_keys == 128 or dtype.itemsize == 2


def operands(dims):
    q, k, v = (torch.ones(16, 2, size, dtype=torch.bfloat16) for size in (dims[0], *dims))
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": torch.tensor([0, 16], dtype=torch.int32)}


@pytest.mark.matrix
@pytest.mark.parametrize("dims", TUNED_HEAD_DIMS, ids=str)
@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_a_multiprocessor_holds_as_many_triton_programs_as_planned(name, dims):
    family = architectures.named(name).family
    (op, given), (backward_op, results) = (
        CALLS[f"{x} {dims[0]}"] for x in ("attention", "backward")
    )
    kernels = offline.triton_kernels(name, op, **given)[1:]
    kernels += offline.triton_kernels(name, backward_op, **results)[1::2]
    forward = tiles_of(architectures.named(name), dispatch.prepare(registry.find(op), **given))
    planned = forward, *tiles.choose_backward(family, *dims)
    for kernel, chosen in zip(kernels, planned, strict=True):
        assert 0 < kernel.metadata.shared * chosen.resident <= family.shared_bytes


def test_interpreter_leaves_triton_able_to_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    given = operands((16, 16))
    with dualpath.force("triton"):
        assert torch.equal(dualpath.varlen_attention(**given), given["v"])
    assert "mma.sync" in offline.triton_kernels("sm_86", **given)[1].asm["ptx"]


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("dims", [*TUNED_HEAD_DIMS, (80, 80), (96, 96), (512, 512)], ids=str)
def test_tritons_key_tiles_are_as_wide_in_pages(dims, dtype):
    """Their width decides the rounding."""
    q, k, v = (torch.ones(16, 2, size).to(dtype) for size in (dims[0], *dims))
    given = {f"{name}_descale": torch.ones(1) for name in "qkv" if dtype == E4M3}
    given["cu_seqlens_q"] = torch.tensor([0, 16])
    pages = {"page_table": torch.zeros(1, 1, dtype=torch.int32), "seqlens_k": torch.tensor([16])}
    op, hopper = registry.find("varlen_attention"), architectures.named("sm_90")
    unpaged = tiles_of(hopper, dispatch.prepare(op, q, k, v, **given))
    paged = tiles_of(hopper, dispatch.prepare(op, q, k[None], v[None], **given, **pages))
    assert paged.columns == unpaged.columns


@pytest.mark.parametrize("deterministic", [False, True])
def test_tritons_tiles_follow_the_batch_only_if_it_is_not_deterministic(deterministic):
    def chosen(queries):
        q, k = (torch.ones(rows, 2, 128, dtype=BF16) for rows in (queries, 500))
        given = {"seqlens_q": torch.tensor([queries]), "seqlens_k": torch.tensor([500])}
        op = registry.find("varlen_attention")
        call = dispatch.prepare(op, q, k, k, **given, deterministic=deterministic)
        return tiles_of(architectures.named("sm_90"), call)

    assert (chosen(1) == chosen(100)) == deterministic


def test_sizes_choose_between_two_triton_kernels():
    def kernels(lengths):
        q = torch.empty(sum(lengths), 4, 64, dtype=BF16)
        built = offline.triton_kernels("sm_90", q=q, k=q, v=q, cu_seqlens_q=prefix(lengths).cpu())
        return tuple(kernel.hash for kernel in built)

    ((setup, for_prefills),) = {*map(kernels, ([100, 50], [9], [16] * 16, [3000, 1], [13] * 700))}
    ((same_setup, for_decodes),) = {*map(kernels, ([1], [8] * 16, [5] * 700))}
    assert setup == same_setup
    assert for_prefills != for_decodes


def test_decodes_have_no_triton_backward_kernels_of_their_own():
    def kernels(length):
        given = dict.fromkeys(("dout", "q", "k", "v", "out"), torch.empty(length, 4, 64).to(BF16))
        given |= {"lse": torch.empty(4, length), "cu_seqlens_q": torch.tensor([0, length])}
        built = offline.triton_kernels("sm_90", "varlen_attention_backward", **given)
        return [kernel.hash for kernel in built]

    assert kernels(3) == kernels(99)
