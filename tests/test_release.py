"""What programs and files made with the last release rely on. It made `tests/data/release`."""

import io
import json
import pickle
import zipfile

import pytest
import torch
from torch.utils import _pytree as pytree

import dualpath
from dualpath.cli import main
from dualpath.runtime import registry, settings
from dualpath.verify import dumps
from tests.support import ROOT, public_surface
from tests.support.quantize import assert_same_bits

RELEASE = ROOT / "tests" / "data" / "release"
PINNED = json.loads((RELEASE / "surface.json").read_text())
DUMPS, EXPORTED = (zipfile.ZipFile(RELEASE / name) for name in ("dumps.zip", "exported.zip"))


def breaks(pinned, present, path=""):
    """Anything may be added, except a parameter that callers would have to pass."""
    if not isinstance(pinned, dict):
        return [] if pinned == present else [f"{path} was {pinned!r} and is {present!r}"]
    found = [f"{path} {name} is gone" for name in pinned if name not in present]
    if path.endswith("parameters"):
        added = (name for name in present if name not in pinned)
        found += [f"{path} {name} is required" for name in added if "required" in present[name]]
    for name in pinned.keys() & present.keys():
        found += breaks(pinned[name], present[name], f"{path} {name}")
    return found


def test_every_name_signature_and_flag_is_kept():
    assert breaks(PINNED, public_surface.surface()) == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda x, kind: 0,
        lambda x, fmt, kind, *, with_amax=False: 0,
        lambda x, kind, fmt=1, *, with_amax=False: 0,
        lambda x, kind, fmt=None, *, with_amax=False, more: 0,
    ],
    ids=["removed", "reordered", "another default", "a new required one"],
)
def test_the_pin_sees_a_changed_parameter(monkeypatch, changed):
    monkeypatch.setattr(dualpath, "activation", changed)
    assert breaks(PINNED, public_surface.surface())


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("swiglu", {"interleave": 1}),
        ("clamped_swiglu", {"limit": 0.5}),
        ("clamped_swiglu", {"alpha": 0.5}),
        ("clamped_swiglu", {"offset": 0.5}),
        ("situ_glu", {"beta1": 0.5}),
        ("situ_glu", {"beta2": 0.5}),
    ],
)
def test_every_gated_parameter_is_honoured(kind, params):
    x = torch.randn(4, 8)
    assert not torch.equal(*(dualpath.gated_activation(x, kind, **given) for given in ({}, params)))


@pytest.mark.parametrize(
    ("name", "read", "values"),
    [
        ("FORCE", settings.forced_path, {x: x for x in ("auto", "cute", "triton", "reference")}),
        ("DEBUG", settings.cross_checking, dict.fromkeys(("1", "true", "yes", "on"), True)),
        ("DEBUG", settings.cross_checking, dict.fromkeys(("0", "false", "no", "off"), False)),
        ("ON_FALLBACK", settings.on_fallback, {x: x for x in ("ignore", "warn", "error")}),
        (
            "ARCH",
            settings.architecture,
            {"sm_120": "sm_120", "sm_90a": "sm_90", "gfx942": "gfx942"},
        ),
        ("DUMP_DIR", lambda: str(settings.dump_directory()), {"dumps": "dumps"}),
        ("CACHE_DIR", lambda: str(settings.cache_directory()), {"cache": "cache"}),
    ],
)
def test_every_variable_is_read(monkeypatch, name, read, values):
    for text, expected in values.items():
        monkeypatch.setenv(f"DUALPATH_{name}", text)
        assert read() == expected


@pytest.mark.parametrize("name", [name for name in DUMPS.namelist() if name != "results"])
def test_a_dump_of_each_op_gives_the_same_results(tmp_path, name):
    path, expected = DUMPS.extract(name, tmp_path), torch.load(io.BytesIO(DUMPS.read("results")))
    op, arguments = dumps.load(tmp_path / name, torch.device("cpu"))
    results = [
        x for x in pytree.tree_leaves(registry.find(op).function(**arguments)) if x is not None
    ]
    assert_same_bits(results, expected[name])
    assert main(["compare", "--replay", path]) == 0


def test_an_exported_program_of_every_op_gives_the_same_results():
    program = torch.export.load(io.BytesIO(EXPORTED.read("program.pt2")))
    inputs, expected = torch.load(io.BytesIO(EXPORTED.read("results")))
    assert_same_bits(tuple(program.module()(*inputs)), expected)


def test_a_model_pickled_with_swapped_activations_finds_them():
    assert pickle.loads(b"cdualpath.ops.quantize\ngated_activation\n.") is dualpath.gated_activation
    for name in ("TwoProjectionMLP", "OneProjectionMLP"):
        found = pickle.loads(f"cdualpath.integrations._transformers_mlp\n{name}\n.".encode())
        assert issubclass(found, torch.nn.Module)
