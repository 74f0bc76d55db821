"""`import flash_attn` after the opt-in call."""

import importlib
import importlib.metadata
import importlib.util
import sys
import types

import pytest

from dualpath.integrations import flash_attn, flash_attn_3, flash_attn_4, flash_attn_alias
from dualpath.integrations._flash import passes_2, passes_3, passes_4
from dualpath.integrations.flash_attn import bert_padding
from dualpath.integrations.flash_attn.layers import rotary


def imported():
    return [name for name in sys.modules if name.startswith("flash_attn")]


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    real = {name: sys.modules.pop(name) for name in imported()}
    yield
    for name in imported():
        del sys.modules[name]
    sys.modules.update(real)


@pytest.mark.parametrize(
    ("module", "name", "source"),
    [
        ("flash_attn", "flash_attn_with_kvcache", flash_attn),
        ("flash_attn.flash_attn_interface", "flash_attn_varlen_func", flash_attn),
        ("flash_attn.flash_attn_interface", "_flash_attn_varlen_backward", passes_2),
        ("flash_attn.bert_padding", "unpad_input", bert_padding),
        ("flash_attn.layers.rotary", "RotaryEmbedding", rotary),
        ("flash_attn.ops.triton.rotary", "apply_rotary", rotary),
        ("flash_attn_interface", "get_scheduler_metadata", flash_attn_3),
        ("flash_attn_3.flash_attn_interface", "_flash_attn_forward", passes_3),
        ("flash_attn.cute", "flash_attn_func", flash_attn_4),
        ("flash_attn.cute.interface", "_flash_attn_fwd", passes_4),
    ],
)
def test_imports_resolve_to_the_adapters(module, name, source):
    flash_attn_alias.activate()
    assert getattr(importlib.import_module(module), name) is getattr(source, name)


def test_what_dualpath_lacks_is_not_found_even_if_it_is_installed():
    flash_attn_alias.activate()
    assert importlib.util.find_spec("flash_attn.cute.softmax") is None
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.modules"):
        importlib.import_module("flash_attn.modules.mha")


def test_checks_for_the_packages_find_them(tmp_path):
    flash_attn_alias.activate()
    package = importlib.import_module("flash_attn")
    finders = list(sys.meta_path)
    flash_attn_alias.activate()
    assert sys.meta_path == finders
    assert package.flash_attn_interface.flash_attn_func is package.flash_attn_func
    assert importlib.util.find_spec("flash_attn_interface") is not None
    assert importlib.metadata.version("Flash-Attn") == package.__version__ == "2.8.3"
    assert importlib.metadata.version("flash-attn-3") == "3.0.0"
    assert list(importlib.metadata.distributions(path=[str(tmp_path)])) == []
    owners = importlib.metadata.packages_distributions()
    assert {"flash_attn", "flash_attn_4"} <= set(owners["flash_attn"])
    assert owners["flash_attn_interface"][0] == "flash_attn_3"


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_interface"])
def test_it_is_too_late_once_the_real_one_is_imported(name):
    sys.modules[name], finders = types.ModuleType(name), list(sys.meta_path)
    with pytest.raises(ImportError, match=f"{name} is already imported"):
        flash_attn_alias.activate()
    assert sys.meta_path == finders
