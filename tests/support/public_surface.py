"""Describes everything public as JSON. `python -m tests.support.public_surface` prints it."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
from unittest import mock

import torch

import dualpath
from dualpath import cli

INTEGRATIONS = (
    *("flash_attn", "flash_attn.bert_padding", "flash_attn.layers.rotary"),
    *("flash_attn_3", "flash_attn_4", "flash_attn_alias", "torch_attention", "transformers"),
    *("flash_mla", "vllm"),
)
MODULES = (
    "dualpath",
    "dualpath.distributed",
    "dualpath.nn",
    *(f"dualpath.integrations.{name}" for name in INTEGRATIONS),
)


def parameters(function):
    """Each parameter's kind, its place if it can be given by position, and its default."""
    found = {}
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        default = "required" if each.default is each.empty else f"default {each.default!r}"
        words = [each.kind.description, f"at {place}" * positional, default * (not variadic)]
        found[each.name] = ", ".join(filter(None, words))
    return found


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    if issubclass(value, Exception):
        return {"bases": {base.__name__: True for base in value.__mro__[1:]}}
    methods = inspect.getmembers(value, inspect.isfunction)
    return {
        "module": value.__module__,
        "parameters": parameters(value),
        "methods": {name: {"parameters": parameters(f)} for name, f in methods if name[0] != "_"},
    }


def arguments(parser):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found |= {name: arguments(each) for name, each in action.choices.items()}
            continue
        # Two defaults depend on the machine, so only their presence is held.
        default = action.default if action.dest not in ("jobs", "script") else bool(action.default)
        for name in action.option_strings or [action.dest]:
            found[name] = {
                "takes": f"{type(action).__name__}, nargs {action.nargs}, default {default!r}",
                "choices": dict.fromkeys(sorted(action.choices or ()), True),
            }
    return found


def command():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        contextlib.suppress(SystemExit),
    ):
        parse.side_effect = SystemExit
        cli.main([])
    return arguments(parse.call_args.args[0])


def surface():
    explanation = dualpath.explain("activation", torch.ones(1), "relu")
    modules = map(importlib.import_module, MODULES)
    return {
        **{m.__name__: {x: describe(getattr(m, x)) for x in m.__all__} for m in modules},
        "explanation": {field.name: True for field in dataclasses.fields(explanation)},
        "command": command(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
