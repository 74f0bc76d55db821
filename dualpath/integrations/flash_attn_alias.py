"""Makes `import flash_attn` resolve to dualpath, for code that can't be edited.

Importing this module changes nothing.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

__all__ = ["activate"]

_V2 = ("flash_attn", "_flash.passes_2")
_V3 = ("flash_attn_3", "_flash.passes_3")
# Each of flash-attn's modules, and the modules of `dualpath.integrations` that fill it.
_MODULES = {
    "flash_attn": _V2[:1],
    "flash_attn.flash_attn_interface": _V2,
    "flash_attn.bert_padding": ("flash_attn.bert_padding",),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("flash_attn.layers.rotary",),
    "flash_attn.ops": (),
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.rotary": ("flash_attn.layers.rotary",),
    "flash_attn_interface": _V3,
    "flash_attn_3": (),
    "flash_attn_3.flash_attn_interface": _V3,
    "flash_attn.cute": ("flash_attn_4",),
    "flash_attn.cute.interface": ("flash_attn_4", "_flash.passes_4"),
}
# Each distribution, the release whose interface the adapters follow, and the modules that bear it.
_RELEASES = {
    "flash_attn": ("2.8.3", ("flash_attn",)),
    "flash_attn_3": ("3.0.0", ("flash_attn_3", "flash_attn_interface")),
    "flash_attn_4": ("4.0.0b43", ("flash_attn.cute",)),
}
# flash-attn's packages import these, so code reaches them as attributes.
_IMPORTED_WITH = {"flash_attn": "flash_attn_interface", "flash_attn.cute": "interface"}


def activate() -> None:
    """From now on, this process imports flash-attn 2, 3 and 4 from dualpath's adapters.

    `importlib.util.find_spec` and `importlib.metadata` report all three as installed. Libraries
    remember what they found, so call this before importing them. It raises `ImportError` if the
    real flash-attn is already imported.
    """
    for name in _MODULES:
        module = sys.modules.get(name)
        if module is not None and not isinstance(getattr(module, "__loader__", None), _Importer):
            raise ImportError(
                f"{name} is already imported, as {module!r}, and code that holds its functions "
                "would keep them; call flash_attn_alias.activate() before anything imports it",
                name=name,
            )
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())


class _Importer(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in _MODULES:
            return None
        # A package's path is empty, so none of an installed flash-attn's files can mix in.
        is_package = any(other.startswith(f"{name}.") for other in _MODULES)
        return importlib.machinery.ModuleSpec(name, self, origin="dualpath", is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        for source in _MODULES[name]:
            adapter = importlib.import_module(f"dualpath.integrations.{source}")
            vars(module).update({key: getattr(adapter, key) for key in adapter.__all__})
        for version, modules in _RELEASES.values():
            if name in modules:
                vars(module)["__version__"] = version
        if name in _IMPORTED_WITH:
            importlib.import_module(f"{name}.{_IMPORTED_WITH[name]}")

    def find_distributions(self, context: Any = None) -> Iterator["_Distribution"]:
        # A search of chosen directories asks what is on disk there.
        if context is None or context.path is sys.path:
            wanted = re.sub(r"[-_.]+", "_", getattr(context, "name", None) or "").lower()
            yield from (_Distribution(name) for name in _RELEASES if wanted in ("", name))


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        version, modules = _RELEASES[name]
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: dualpath's adapter\n",
            "top_level.txt": "\n".join(module.partition(".")[0] for module in modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
