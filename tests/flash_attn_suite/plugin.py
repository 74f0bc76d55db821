"""The pytest plugin of one worker. Workers draw the same sample, and claim its clusters in turn."""

import dataclasses
import functools
import gc
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from dualpath.integrations import flash_attn_alias
from dualpath.runtime import registry
from tests.flash_attn_suite import sample

_ATTEMPTS = 5
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "OUT_OF_MEMORY")
_KEPT_BYTES = 1 << 30


class Worker:
    def __init__(self, options):
        self.options, self.tests, self.reports = options, {}, []
        self.out = Path(options.out)

    def pytest_sessionstart(self):
        flash_attn_alias.activate()
        _add_test_support(Path(self.options.checkout))
        if torch.cuda.is_available():
            _forbid_the_reference()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector, name, obj):
        """Notes each test's grid, and keeps pytest from listing its cases."""
        if not (inspect.isfunction(obj) and collector.funcnamefilter(name)):
            return None
        marks = getattr(obj, "pytestmark", [])
        axes = [_axis(*mark.args) for mark in marks if mark.name == "parametrize"]
        grid = sample.Grid(f"{collector.nodeid}::{name}", sample.FILES[collector.nodeid], axes)
        if grid.name not in sample.LEFT_OUT:
            others = [getattr(pytest.mark, x.name)(*x.args, **x.kwargs) for x in marks]
            others = [mark for mark in others if mark.name != "parametrize"]
            self.tests[grid.name] = grid, collector, obj, others
        return []

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("a test file could not be imported")
        options = self.options
        drawn = sample.clusters([test[0] for test in self.tests.values()], options.seed)
        for index, (grid, cases) in enumerate(itertools.islice(drawn, options.clusters)):
            if time.time() > options.deadline:
                break
            if options.only and index not in options.only:
                continue
            try:
                log = (self.out / f"{index}.jsonl").open("x", buffering=1)
            except FileExistsError:
                continue  # Another worker has it.
            with log:
                header = {"test": grid.name, "version": grid.version, "cases": len(cases)}
                print(json.dumps(header), file=log)
                for case in cases:
                    print(json.dumps(self._outcome(grid, case)), file=log)
                    self._leave_if_the_context_is_lost()
        return True

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def _outcome(self, grid, case):
        began, label = time.time(), ",".join(f"{name}={x}" for name, x in case.items())
        result = self._run(grid, case, label)
        for attempt in range(1, _ATTEMPTS):
            if not any(words in result["message"] for words in _OUT_OF_MEMORY):
                break
            with FileLock(self.out / "memory.lock"):
                time.sleep(attempt / 4)
                result = self._run(grid, case, label) | {"retries": attempt}
        return {"case": label, **result, "seconds": round(time.time() - began, 2)}

    def _run(self, grid, case, label):
        _, collector, function, marks = self.tests[grid.name]
        name, call = f"{function.__name__}[{label}]", functools.partial(function, **case)
        item = pytest.Function.from_parent(collector, name=name, callobj=call)
        for mark in marks:
            item.add_marker(mark)
        self.reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        report = next((x for x in self.reports if not x.passed), None)
        if report is not None and report.failed:
            sys.last_traceback = sys.last_value = sys.last_exc = None  # They hold its tensors.
            gc.collect()
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _KEPT_BYTES:
            torch.cuda.empty_cache()
        if report is None:
            return {"outcome": "passed", "message": ""}
        if report.skipped:
            reason = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
            return {"outcome": "skipped", "message": reason}
        crash = report.longrepr.reprcrash
        where = f"{Path(crash.path).name}:{crash.lineno}"
        return {"outcome": "failed", "message": crash.message[:400], "where": where}

    def _leave_if_the_context_is_lost(self):
        """After a fault on the device, every later case of this process would fail too."""
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(os.EX_TEMPFAIL)


def _axis(names, values):
    names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    rows = ([value] if len(names) == 1 else value for value in values)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _add_test_support(checkout):
    """Version 4's tests import their reference from the package, and three of its internals."""
    sys.path.append(str(checkout / "hopper"))
    name = "flash_attn.cute.testing"
    spec = importlib.util.spec_from_file_location(name, checkout / "flash_attn/cute/testing.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])

    def internal(*args, **kwargs):
        raise NotImplementedError("this test calls an internal of flash-attn")

    cache_utils = sys.modules["flash_attn.cute.cache_utils"] = types.ModuleType("cache_utils")
    interface = importlib.import_module("flash_attn.cute.interface")
    cache_utils.JITCache = internal
    interface._flash_attn_bwd_sparse_mla = interface._flash_attn_fwd_combine = internal


def _forbid_the_reference():
    """A case passes only on the kernels."""
    for op in registry.OPS.values():
        op.kernels = tuple(
            dataclasses.replace(kernel, objections=lambda *_: ["this suite forbids it"])
            if kernel.path == "reference"
            else kernel
            for kernel in op.kernels
        )
