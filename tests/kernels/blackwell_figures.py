"""Prints what the Blackwell attention kernel uses, beside flash-attn-4's, for docs/gpus.md.

Run it as `python -m tests.kernels.blackwell_figures`, with the `calibration` extra installed.
"""

import collections
import re
from pathlib import Path

import torch

from dualpath import dispatch
from dualpath.runtime import registry
from tests.emulator import builds, emulated
from tests.emulator.calibration import replay
from tests.emulator.calibration.cases import CASES
from tests.support.offline import tool_output
from tests.support.serving import FP8, MXFP8, PLAIN, WIDE, Flavour

_OURS = {
    "BF16, 64": Flavour(torch.bfloat16, (64, 64)),
    "BF16, 128": PLAIN,
    "BF16, 192/128": Flavour(torch.bfloat16, (192, 128)),
    "BF16, 256": Flavour(torch.bfloat16, (256, 256)),
    "BF16, 512": WIDE,
    "FP8, 128": FP8,
    "MXFP8, 128": MXFP8,
}
_THEIRS = {"flash-attn-4, BF16, 128": "flash packed", "flash-attn-4, FP8, 128": "flash e4m3 128"}
_HEAD = "Kernel, head size|Warps|Registers|Spilled bytes|Shared memory, KiB|Tensor memory columns"
_HEAD += "|Instructions|`ex2` among them"
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@!?U?P\w )?(\S+)(.*);")


def softmax_loop(sass):
    """Returns the opcodes on the shortest way round a loop that exponentiates a row of scores."""
    code, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(code)
        elif found := _INSTRUCTION.match(line):
            code.append(found.groups())

    def following(index):
        predicate, opcode, operands = code[index]
        conditional = predicate or re.search(r"U?P\d", operands) or "DIV" in opcode
        if opcode.startswith("BRA"):
            yield labels[re.search(r"\.L_x_\d+", operands)[0]]
        if conditional or not opcode.startswith(("BRA", "EXIT", "RET")):
            yield from range(index + 1, min(index + 2, len(code)))

    def cycle(start):
        before, queue = {}, collections.deque([start])
        while queue and start not in before:
            index = queue.popleft()
            for successor in set(following(index)) - before.keys():
                before[successor] = index
                queue.append(successor)
        path = [before[start]] if start in before else []
        while path and path[-1] != start:
            path.append(before[path[-1]])
        return [code[index][1] for index in path]

    exponentials = [i for i, (_, opcode, _) in enumerate(code) if opcode.startswith("MUFU.EX2")]
    cycles = map(cycle, exponentials[::16])
    return min((x for x in cycles if x.count("MUFU.EX2") >= 64), key=len)


def _row(name, device, folder):
    launch, (cubin,) = device.launches[-1], Path(folder).glob("*.cubin")
    usage = re.findall(r"REG:(\d+) STACK:(\d+)", tool_output("cuobjdump", "-res-usage", cubin))
    registers, spilled = (max(map(int, column)) for column in zip(*usage, strict=True))
    loop = softmax_loop(tool_output("nvdisasm", "-c", cubin))
    ptx = (folder / builds.PTX).read_text()
    counted = re.search(r"tcgen05.alloc\S+\s+\[.*\],\s*(\S+);", ptx)[1]
    columns = re.search(rf"mov\S+\s+{counted}, (\d+);", ptx)[1] if "%" in counted else counted
    sizes = launch.block[0] // 32, registers, spilled, round(launch.shared_bytes / 1024), columns
    return [name, *map(str, (*sizes, len(loop), loop.count("MUFU.EX2")))]


def _rows():
    op = registry.find("varlen_attention")
    (kernel,) = (x for x in op.kernels if x.name == "cute_attention_sm100")
    for name, flavour in _OURS.items():
        case = flavour.case([1], [1], (4, 1))
        with emulated("sm_100") as device:
            case.run()
        build = kernel.build(device.arch, dispatch.prepare(op, **case.given))
        yield _row(name, device, builds.of(build))
    for name, case in _THEIRS.items():
        yield _row(name, replay.run(case)[0], builds.folder_of(replay.key(CASES[case])))


def main():
    head = _HEAD.split("|")
    for row in (head, ["---"] * len(head), *_rows()):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
