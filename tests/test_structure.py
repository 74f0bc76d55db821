"""The package's layering, and what its declarations promise to type checkers."""

import importlib
import inspect
import re
import typing

import pytest
import torch
from packaging.requirements import Requirement

import dualpath
from dualpath.cute_kernels.jit import sources
from dualpath.ops.latent_attention.api import LatentOptions
from dualpath.ops.quantize.arguments import AmaxArguments, GatedArguments, GatedParameters
from dualpath.runtime import records, registry
from dualpath.specs.attention import AttentionCall, PackedOptions
from dualpath.specs.latent_attention import LatentCall
from tests.support import ROOT, public_surface

PACKAGE = ROOT / "dualpath"
PATHS = ("cute_kernels", "triton_kernels", "reference")


def imported_by(source):
    """The modules of the package that `source` imports, as tuples like ("ops", "merge")."""
    names = (name.split(".") for name in sources._imports(source))
    return {tuple(name[1:]) for name in names if name[0] == "dualpath" and len(name) > 1}


@pytest.mark.parametrize("path", [*PATHS, "specs"])
def test_a_call_flows_one_way(path):
    above = {"ops", "dispatch", "verify", "cli", "integrations", "distributed", *PATHS} - {path}
    for source in (PACKAGE / path).rglob("*.py"):
        assert not {name[0] for name in imported_by(source)} & above, source


@pytest.mark.parametrize("path", PATHS[:2])
def test_kernel_families_share_code_only_through_common(path):
    for source in (PACKAGE / path).glob("*/**/*.py"):
        family = source.relative_to(PACKAGE / path).parts[0]
        used = {name[1] for name in imported_by(source) if name[0] == path}
        assert used <= {family, "common", "jit"}, source


def test_every_op_has_a_record_with_its_functions_arguments():
    for op in registry.OPS.values():
        call = op.checks.typical(torch.device("cpu"))
        args = op.bind(**call)
        again = op.bind(**records.to_arguments(args))
        assert op.schema.flatten(
            op.schema.unflatten(op.schema.flatten(again))
        ) == op.schema.flatten(args)


@pytest.mark.parametrize(
    ("options", "record", "named"),
    [
        (PackedOptions, AttentionCall, {"return_lse", "return_amax"}),
        (LatentOptions, LatentCall, {"return_lse"}),
        (GatedParameters, GatedArguments, {"fmt", "with_amax", "amax", "rng_state"}),
        (GatedParameters, AmaxArguments, {"group_sizes", "kind", "dy"}),
    ],
)
def test_typed_keywords_are_the_records_fields(options, record, named):
    keywords, fields = typing.get_type_hints(options), typing.get_type_hints(record)
    assert keywords.keys() == record._field_defaults.keys() - named
    assert all(fields[name] in (hint, hint | None) for name, hint in keywords.items())


def test_no_public_signature_has_any():
    for module in map(importlib.import_module, public_surface.MODULES):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                assert not re.search(r"\bAny\b", str(inspect.signature(function))), name


def test_an_option_of_packed_attention_is_refused_by_dense_attention():
    q = torch.ones(1, 1, 1, 8).half()
    with pytest.raises(TypeError, match="attention takes no cu_seqlens_q"):
        dualpath.attention(q, q, q, cu_seqlens_q=q)
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        dualpath.attention(q, q, q, casual=True)


def test_the_requirements_admit_the_engines_pins_and_leave_triton_to_torch():
    text = (ROOT / "pyproject.toml").read_text().split("\ndependencies = [")[1].split("\n]")[0]
    required = {x.name: x.specifier for x in map(Requirement, re.findall(r'"(.*)",', text))}
    # vLLM 0.35 and SGLang 1.0 pin these.
    assert "4.8.0" in required["nvidia-cutlass-dsl"]
    assert "0.1.11" in required["apache-tvm-ffi"]
    assert "triton" not in required
