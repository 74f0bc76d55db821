"""Which path a call takes, on any architecture. None of this needs a GPU."""

import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.cute_kernels.jit.target import target_of
from dualpath.errors import BuildError
from dualpath.runtime import architectures, registry
from tests.support import HAS_GPU, python, replace_kernels
from tests.support.limits import known_limit

CUTE, TRITON = "cute_attention_sm90", "triton_attention"


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def arguments(size=64, **changes):
    operands = {"q": zeros(8, 4, size), "k": zeros(8, 2, size), "v": zeros(8, 2, size)}
    return operands | {"seqlens_q": torch.tensor([8])} | changes


def explain(**changes):
    return dualpath.explain(dualpath.varlen_attention, **arguments(**changes))


def attend(**changes):
    return dualpath.varlen_attention(**arguments(**changes))


@pytest.fixture(autouse=True)
def _no_supposed_gpu(monkeypatch):
    monkeypatch.delenv("DUALPATH_ARCH", raising=False)


@pytest.fixture
def ran(monkeypatch):
    """Replaces the kernels with ones that only note their path."""
    paths, op = [], registry.find("varlen_attention")
    kernels = [dataclasses.replace(k, run=lambda *_, k=k: paths.append(k.path)) for k in op.kernels]
    replace_kernels(monkeypatch, op, kernels)
    return paths


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "cute") for name in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "sm_121")),
        *((name, "cute") for name in ("sm_100", "sm_103")),
        *((name, "triton") for name in ("sm_110", "sm_130", "gfx942")),
        *((name, "reference") for name in ("sm_75", "mps", "cpu")),
    ],
)
@pytest.mark.filterwarnings("ignore::dualpath.FallbackWarning")
def test_choice_by_architecture(pretend, ran, name, expected):
    pretend(name)
    assert explain().path == expected
    assert ran == []
    attend()
    assert ran == [expected]


@pytest.mark.parametrize(
    ("text", "name", "kernel"),
    [
        (" SM_120a ", "sm_120", "cute_attention_sm80"),
        ("sm_90", "sm_90", CUTE),
        ("gfx90a", "gfx90a", TRITON),
    ],
)
def test_explain_answers_for_a_gpu_that_is_not_here(monkeypatch, ran, text, name, kernel):
    monkeypatch.setenv("DUALPATH_ARCH", text)
    assert (explain().architecture, explain().kernel) == (name, kernel)
    attend()
    assert ran == ["reference"]


@pytest.mark.parametrize(
    ("name", "present", "target"),
    [
        ("sm_120", "sm_90", ("sm_90", 90)),
        ("sm_80", "sm_90", ("sm_90", 80)),
        ("sm_89", "sm_121", ("sm_121", 89)),
        ("sm_86", "sm_80", ("sm_80", 80)),
        ("sm_89", "sm_80", None),
        ("sm_80", "sm_89", None),
        ("sm_90", "sm_100", None),
        ("sm_75", "gfx942", None),
    ],
)
def test_a_gpu_plays_only_parts_whose_kernels_it_can_run(monkeypatch, name, present, target):
    monkeypatch.setenv("DUALPATH_ARCH", name)
    monkeypatch.setattr(architectures, "real", lambda _: architectures.named(present, 7))
    if target is None:
        with pytest.raises(ValueError, match=f"DUALPATH_ARCH is {name}.*this {present} has"):
            architectures.of(torch.device("cuda", 0))
        return
    arch = architectures.of(torch.device("cuda", 0))
    assert (arch.family, arch.multiprocessors) == (architectures.named(name).family, 7)
    assert (target_of(arch).present, target_of(arch).capability) == target


@pytest.mark.parametrize("text", ["hopper", "12.0", "sm_", "sm_9", "cpu"])
def test_misspelt_architecture_gives_examples(monkeypatch, text):
    monkeypatch.setenv("DUALPATH_ARCH", text)
    with pytest.raises(ValueError, match=f"DUALPATH_ARCH is '{text}'; it must name a GPU, as sm_"):
        attend()


@pytest.mark.parametrize(
    ("rows", "batch", "options", "kernel"),
    [
        (1, 1, {}, "cute_attention_decode"),
        (64, 8, {}, "cute_attention_decode"),
        (9, 1, {}, CUTE),
        (128, 128, {}, "cute_attention_decode"),
        (129, 129, {}, CUTE),
        (400, 100, {}, CUTE),  # It may be 99 decodes and a prompt.
        (1, 1, {"deterministic": True}, CUTE),
        (1, 1, {"dropout": 0.1}, CUTE),
    ],
)
def test_shapes_pick_the_decode_kernel(pretend, rows, batch, options, kernel):
    pretend("sm_90")
    lengths, kv = torch.ones(batch, dtype=torch.int32), zeros(500, 2, 64)
    given = {"q": zeros(rows, 4, 64), "k": kv, "v": kv, "seqlens_q": lengths, "seqlens_k": lengths}
    assert explain(**given, **options).kernel == kernel


def test_families_cover_their_minor_versions():
    assert architectures.named("sm_121").family is architectures.named("sm_120").family
    assert architectures.named("sm_86").family.shared_bytes == 99 * 1024


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"size": 20}, "q has head size 20; it needs a multiple of 8"),
        ({"k": zeros(8, 2, 68)[..., :64]}, "k has stride 68 in axis 1"),
        ({"v": zeros(8, 2, 72)[..., 1:65]}, "v starts 2 bytes past a 16-byte boundary"),
        ({"q": zeros(8, 4, 128)[..., ::2]}, "q has stride 2 in its last axis"),
        ({"out": zeros(8, 260)[:, :256].view(8, 4, 64)}, "out has stride 260 in axis 0"),
        ({"scale": -1.0}, "scale is -1.0"),
    ],
)
def test_one_rule_serves_explain_fallback_and_forcing(pretend, ran, changes, reason):
    pretend("sm_90")
    explanation = explain(**changes)
    assert (explanation.path, explanation.kernel) == ("triton", TRITON)
    assert any(reason in text for text in explanation.rejected[CUTE])
    assert reason in str(explanation)
    with pytest.warns(dualpath.FallbackWarning, match=reason):
        attend(**changes)
    with dualpath.force("cute"):
        for function in (attend, explain):
            with pytest.raises(dualpath.UnsupportedError, match=reason):
                function(**changes)
    assert ran == ["triton"]


def test_fused_views_take_the_fast_path(pretend):
    pretend("sm_90")
    q, k, v = zeros(8, 8, 72).split([4, 2, 2], 1)
    assert explain(q=q, k=k, v=v).path == "cute"
    assert dualpath.explain("attention", *[zeros(2, 4, 8, 64).transpose(1, 2)] * 3).path == "cute"


def test_explain_accounts_for_every_kernel(pretend):
    pretend("sm_90")
    with dualpath.force("triton"):
        rejected = explain().rejected
    assert "small batches of decodes" in rejected.pop("cute_attention_decode")[0]
    assert rejected == dict.fromkeys(
        (CUTE, "reference_attention"), ("can run, but triton is forced",)
    )
    with pytest.raises(ValueError, match=r"op is 'gemm'; it must be one of .*varlen_attention"):
        dualpath.explain("gemm")


def test_fallback_policy(pretend, ran, monkeypatch):
    pretend("sm_90")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        monkeypatch.setenv("DUALPATH_ON_FALLBACK", "ignore")
        attend(size=20)
        assert not caught
        monkeypatch.delenv("DUALPATH_ON_FALLBACK")
        attend(size=20)
        attend(size=20)
        assert [warning.filename for warning in caught] == [__file__]
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    with pytest.raises(dualpath.UnsupportedError, match="head size 20"):
        attend(size=20)
    with dualpath.force("triton"):
        attend(size=20)
    pretend("cpu")
    attend(size=20)
    assert ran == ["triton"] * 4 + ["reference"]


def test_a_kernel_that_fails_to_build_gives_way(pretend, ran, monkeypatch):
    def fail(*_):
        raise BuildError("it failed to build: no ptxas")

    pretend("sm_90")
    op = registry.find("varlen_attention")
    kernels = [dataclasses.replace(k, run=fail) if k.name == CUTE else k for k in op.kernels]
    replace_kernels(monkeypatch, op, kernels)
    with pytest.warns(dualpath.FallbackWarning, match="no ptxas"):
        attend()
    with dualpath.force("cute"), pytest.raises(dualpath.UnsupportedError, match="no ptxas"):
        attend()
    assert ran == ["triton"]


@pytest.mark.parametrize(
    ("text", "expected"), [(" Triton ", "triton"), ("AUTO", "reference"), ("", "reference")]
)
def test_variable_ignores_case_and_spaces(monkeypatch, text, expected):
    monkeypatch.setenv("DUALPATH_FORCE", text)
    assert explain().path == expected


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("FORCE", "auto, cute, triton, reference"),
        ("DEBUG", "1, true"),
        ("ON_FALLBACK", "ignore, warn, error"),
    ],
)
def test_misspelt_value_names_the_choices(monkeypatch, name, choices):
    monkeypatch.setenv(f"DUALPATH_{name}", "trition")
    with pytest.raises(
        ValueError, match=f"DUALPATH_{name} is 'trition'; it must be one of {choices}"
    ):
        attend()


def test_force_checks_its_argument():
    with pytest.raises(ValueError, match="'fast'; it must be one of auto"):
        dualpath.force("fast")
    with pytest.raises(TypeError, match="None; it must be one of auto"):
        dualpath.force(None)


def test_overrides_nest_and_stay_in_their_thread(pretend, monkeypatch):
    pretend("sm_90")
    monkeypatch.setenv("DUALPATH_FORCE", "reference")
    with dualpath.force("triton"):
        with pytest.raises(KeyError), dualpath.force("auto"):
            assert explain().path == "cute"
            raise KeyError
        assert explain().path == "triton"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(explain).result().path == "reference"
    assert explain().path == "reference"


def test_import_is_light():
    code = """
import sys, torch, dualpath
q = torch.zeros(1, 4, 1, 8).half()
dualpath.attention(q, q, q)
print([name for name in ("cutlass", "triton") if name in sys.modules], torch.cuda.is_initialized())
"""
    assert python("-c", code).stdout.strip() == "[] False"


def test_broken_dsl_leaves_triton_and_info_says_why(tmp_path):
    (tmp_path / "cutlass.py").write_text("raise OSError('libcute.so is missing')")
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import dualpath, dualpath.cli
from dualpath.runtime import architectures
from dualpath.runtime import registry
dualpath.cli.main(["info"])
architectures.of = lambda _: architectures.named("sm_90")
typical = registry.find("attention").checks.typical("cpu")
print("path:", dualpath.explain("attention", **typical).path)
"""
    output = python("-c", code, COLUMNS="200").stdout
    assert "nvidia-cutlass-dsl does not import: OSError: libcute.so is missing" in output
    assert "path: triton" in output


@pytest.mark.parametrize(
    ("heads", "left", "alibi", "path"),
    [(8, 511, 1, "triton"), (8, 511, 0, "cute"), (8, 512, 1, "cute"), (2, 127, 1, "cute")],
)
def test_auto_takes_triton_where_it_is_faster(monkeypatch, pretend, heads, left, alibi, path):
    op, paths = registry.find("varlen_attention_backward"), []
    kernels = [dataclasses.replace(k, run=lambda *_, k=k: paths.append(k.path)) for k in op.kernels]
    replace_kernels(monkeypatch, op, kernels)
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    pretend("sm_90")
    q = zeros(8, heads, 64)
    given = arguments(q=q, out=q, dout=q, lse=torch.zeros(heads, 8), window=(left, 0))
    given["alibi_slopes"] = torch.ones(heads) if alibi else None
    explanation = dualpath.explain(op.name, **given)
    assert explanation.path == path
    assert ("but Triton is faster" in str(explanation)) == (path == "triton")
    op.function(**given)
    with dualpath.force("cute"):
        op.function(**given)
    kernels[-2] = dataclasses.replace(kernels[-2], unavailable=lambda: "no triton")
    replace_kernels(monkeypatch, op, kernels)
    op.function(**given)
    assert paths == [path, "cute", "cute"]


@pytest.mark.parametrize(
    ("op", "gpu", "reason", "is_known"),
    [
        ("attention_backward", 120, None, False),
        ("attention_backward", 90, None, False),
        ("attention", 120, None, False),
        ("attention", 120, "head size is 512; the most is 256", True),
        ("attention", 120, "head size is 128; the most is 64", False),
        ("attention", 80, "FP8 needs sm_89", True),
        ("attention", 120, "FP8 needs sm_89", False),
    ],
)
def test_the_suite_skips_only_documented_refusals(op, gpu, reason, is_known):
    lines = [f"{op} can't take the forced cute path on sm_{gpu}:", "  cute_sm90: it needs a Hopper"]
    lines += [f"  cute_attention_sm80: {reason}"] if reason else []
    assert bool(known_limit("\n".join(lines))) == is_known


_EXPLAIN = """
import sys, torch, dualpath
q = torch.ones(1, 8, 2, 64, dtype=torch.bfloat16)
assert dualpath.explain("attention", q, q, q).path == "cute"
assert "cutlass" not in sys.modules
"""
_FORK = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=lambda: torch.ones(1).cuda().item())
child.start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("gpu", ["sm_90", "sm_120"])
def test_explaining_cpu_tensors_leaves_a_forked_child_its_gpu(gpu):
    python("-c", _EXPLAIN + _FORK * HAS_GPU, DUALPATH_ARCH=gpu)


@pytest.mark.parametrize(
    ("arch", "reason"),
    [
        (architectures.named("sm_103"), None),
        (architectures.named("sm_110"), "it is for sm_100 and sm_103, not sm_110"),
        (architectures.named("sm_100", present="sm_90"), "this sm_90 can't play"),
    ],
)
def test_which_gpus_take_the_blackwell_kernel(arch, reason):
    op = registry.find("varlen_attention")
    call = dispatch.prepare(op, **op.checks.typical(torch.device("cpu")))
    explanation = dispatch.explain_on(arch, op, call)
    assert explanation.kernel == ("triton_attention" if reason else "cute_attention_sm100")
    assert not reason or reason in explanation.rejected["cute_attention_sm100"][0]


def test_a_hopper_gpu_explains_blackwell_as_it_is(monkeypatch):
    monkeypatch.setattr(architectures, "real", lambda _: architectures.named("sm_90", 132))
    assert architectures.supposed("sm_100", torch.device("cuda", 0)).present == "sm_100"
