"""Compiles calibration cases and saves their calls. It runs as a process of its own, since the
peers patch the DSL when they are imported.
"""

import os
import sys
import types
from unittest import mock

import torch

from tests.emulator import builds, host
from tests.emulator.calibration import replay
from tests.emulator.calibration.cases import CASES


def _variables(gpu):
    return {
        "CUTE_DSL_ARCH": f"{gpu}a",
        "FLASH_ATTENTION_ARCH": gpu,
        "FLASH_ATTENTION_NUM_SMS": str(replay.MULTIPROCESSORS),
        "QUACK_ARCH": gpu.removeprefix("sm_"),
        "QUACK_CACHE_ENABLED": "0",
    }


def _hardware(*_):
    return types.SimpleNamespace(
        get_device_multiprocessor_count=lambda: replay.MULTIPROCESSORS,
        get_max_active_clusters=lambda cluster_size: replay.MULTIPROCESSORS // cluster_size,
    )


def _plain(value):
    """A compiled function takes any record as a tuple, and the DSL's numbers as Python's."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value if isinstance(value, torch.Tensor) else getattr(value, "value", value)


def record(case, folder):
    from cutlass import cute

    calls, compile_ = [], cute.compile

    def compile_and_keep(*arguments, options):
        keeping = f"--keep-ptx --keep-cubin --dump-dir {folder}"
        builds.keep(compile_(*arguments, options=f"{options} {keeping}"), folder)
        return lambda *given: calls.append(_plain(given))

    torch.manual_seed(0)
    with mock.patch.object(cute, "compile", compile_and_keep):
        results = case.call(**case.options)
    (arguments,) = calls
    torch.save((arguments, results), folder / replay.CALL)


def main(names):
    """The peers read their variables once, so the cases must all be for one GPU."""
    (gpu,) = {CASES[name].gpu for name in names}
    os.environ.update(_variables(gpu))
    import cutlass.utils.hardware_info

    cutlass.utils.HardwareInfo = cutlass.utils.hardware_info.HardwareInfo = _hardware
    torch.Tensor.is_cuda = True
    convert = cutlass.cute.runtime.from_dlpack
    cutlass.cute.runtime.from_dlpack = lambda x, **given: convert(host.as_if_on_gpu(x), **given)
    for name in names:
        case = CASES[name]
        builds.cached(replay.key(case), lambda folder, case=case: record(case, folder))


if __name__ == "__main__":
    main(sys.argv[1:])
