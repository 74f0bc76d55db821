"""Faults that any op's kernel can have. Each takes a right `run`, a call and its outputs."""

import dataclasses

import torch

from tests.support import HAS_GPU, replace_kernels


def with_call(change):
    return lambda run, call, outputs: run(change(call), outputs)


def with_forward(change):
    return with_call(lambda call: call._replace(forward=change(call.forward)))


def with_outputs(change):
    def fault(run, call, outputs):
        run(call, outputs)
        change(outputs)

    return fault


def scaled(name, factor=1.05):
    def change(outputs):
        if (x := getattr(outputs, name)) is not None:
            x.copy_(x.float() * factor)

    return with_outputs(change)


def as_bytes(x):
    return x.view(torch.uint8) if x.itemsize == 1 else x


def rolled(x, axis):
    return None if x is None or x.ndim == 0 else as_bytes(x).roll(1, axis).view(x.dtype)


def swapped(name, axis=0):
    """Each entry along the axis gets its neighbour's value."""

    def change(call):
        wrong = rolled(getattr(call, name), axis)
        return call if wrong is None else call._replace(**{name: wrong})

    return with_call(change)


def swapped_output(name, axis=0):
    def change(outputs):
        if (x := getattr(outputs, name)) is not None:
            x.copy_(rolled(x, axis))

    return with_outputs(change)


def stale_tail(*names):
    """The last row is never written."""

    def fault(run, call, outputs):
        tensors = [as_bytes(x) for name in names if (x := getattr(outputs, name)) is not None]
        before = [x.clone() for x in tensors]
        run(call, outputs)
        for x, old in zip(tensors, before, strict=True):
            last = (-1,) * max(x.ndim - 1, 1)
            x[last] = old[last]

    return fault


def lost_output_tile(*names):
    def change(outputs):
        for x in (getattr(outputs, name) for name in names):
            if x is not None:
                as_bytes(x)[..., :32, :32].zero_()

    return with_outputs(change)


def plant_fault(monkeypatch, op, path, fault):
    """Without a GPU, the reference stands in for the kernel, as the interpreter is slow."""

    def faulty(kernel):
        def run(arch, call, outputs):
            right = kernel if HAS_GPU and not kernel.objections(arch, call) else op.reference
            fault(lambda *given: right.run(arch, *given), call, outputs)

        return dataclasses.replace(kernel, run=run)

    replace_kernels(monkeypatch, op, [faulty(k) if k.path == path else k for k in op.kernels])
