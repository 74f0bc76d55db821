"""Converted models under FSDP2 and tensor parallelism. Each of two gloo ranks runs this module.

Usage: [BACKEND=aot_eager] python -m tests.nn.parallel_cases RANK FOLDER
"""

import contextlib
import copy
import gc
import os
import sys
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dualpath
from dualpath.ops.recipes import weights
from tests.support import assert_same, ints
from tests.support.moe import Layer
from tests.support.recipes import normal, relative_error
from tests.support.reuse import alive, micro_batches, recording_copies, without_reuse


def mlp():
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 32))


def fsdp(mesh):
    """Every rank has the same tokens, so the mean of their gradients is exact."""
    plain = dualpath.nn.convert(mlp().bfloat16(), "blockfp8")
    model = copy.deepcopy(plain)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    optimizers = [torch.optim.SGD(each.parameters(), lr=2**-7) for each in (model, plain)]
    for _ in range(3):
        x = normal(24, 32)
        ours = model(x)
        kept = [each for each in gc.get_objects() if type(each) is dualpath.QuantizedTensor]
        assert not kept, "an unsharded copy outlives its layer's forward pass"
        expected = plain(x)
        assert_same(ours, expected)
        for out, optimizer in zip((ours, expected), optimizers, strict=True):
            out.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same([p.full_tensor() for p in model.parameters()], list(plain.parameters()))


def sharded_mlp(mesh, reshard_after_forward, reduce_dtype=None):
    model = dualpath.nn.convert(mlp(), "blockfp8")
    if backend := os.environ.get("BACKEND"):
        for layer in model[::2]:
            layer.compile(backend=backend)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    for module in (model[0], model[2], model):
        fully_shard(
            module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard_after_forward
        )
    return model


def accumulate(model, stays_gathered, always_syncs):
    """Three steps of three micro-batches. Returns all results, and each step's count of copies."""
    optimizer, results, counts = torch.optim.AdamW(model.parameters(), fused=True), [], []
    for _ in range(3):
        with recording_copies() as copies:
            for is_last in (False, False, True):
                model.set_reshard_after_backward(is_last or not stays_gathered)
                model.set_requires_gradient_sync(is_last or always_syncs)
                results += micro_batches(model, [normal(8, 32)])
                assert not alive(copies) or (stays_gathered and not is_last)
        optimizer.step()
        optimizer.zero_grad()
        counts.append(len(copies))
    return [*results, *[x.full_tensor() for x in model.parameters()]], counts


def fsdp_in_micro_batches(mesh):
    """Each of the two weights is quantized once for each time that it is gathered."""
    for reshard_after_forward, stays_gathered, always_syncs, reduce_dtype, gathers in (
        (False, True, False, None, 1),
        (False, True, False, torch.float32, 1),
        (False, True, True, None, 1),
        (False, False, True, None, 3),
        (True, False, True, None, 6),
    ):
        runs = []
        for context in (contextlib.nullcontext, without_reuse):
            torch.manual_seed(0)
            with context():
                model = sharded_mlp(mesh, reshard_after_forward, reduce_dtype)
                runs.append(accumulate(model, stays_gathered, always_syncs))
        (ours, counts), (expected, _) = runs
        assert_same(ours, expected)
        assert counts[1:] == [2 * gathers] * 2, counts


def fsdp_refills(mesh):
    """No step comes between these changes, and no version of the unsharded weight shows them."""
    model, inputs = sharded_mlp(mesh, False), [normal(8, 32)]
    accumulate(model, True, True)
    model.set_reshard_after_backward(False)

    def load():
        model.load_state_dict({name: x * 0.75 for name, x in model.state_dict().items()})

    def write_shards():
        for layer in model[::2]:
            layer.reshard()
            layer.weight.to_local().data.mul_(0.75)

    for change in (load, write_shards):
        with recording_copies() as copies:
            before = micro_batches(model, inputs)
        assert alive(copies) == 2
        change()
        assert not alive(copies)
        after = micro_batches(model, inputs)
        with without_reuse():
            assert_same(after, micro_batches(model, inputs))
        assert not torch.equal(after[0], before[0])
        write_shards()


def fsdp_over_tensor_parallel(_):
    mesh, runs = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor")), []
    for context in (contextlib.nullcontext, without_reuse):
        torch.manual_seed(0)
        model = dualpath.nn.convert(mlp().bfloat16(), "blockfp8")
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"], reshard_after_forward=False)
        with context():
            runs.append(accumulate(model, True, False))
    (ours, counts), (expected, _) = runs
    assert_same(ours, expected)
    assert counts[1:] == [2, 2], counts


def tensor_parallel(mesh):
    """Shards are whole blocks here, so only the rounding of partial sums differs."""
    plain = mlp().bfloat16()
    model = parallelize_module(
        copy.deepcopy(plain), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    for each in (model, plain):
        dualpath.nn.convert(each, "blockfp8")
    x, dy, run = normal(2, 12, 32), normal(2, 12, 32).detach(), model
    out = model(x) + 0
    ours, expected = (
        [y, *torch.autograd.grad(y, (x, *each.parameters()), dy)]
        for y, each in ((out, model), (plain(x), plain))
    )
    for mine, theirs in zip(ours, expected, strict=True):
        whole = mine.full_tensor() if hasattr(mine, "placements") else mine
        assert relative_error(whole, theirs) < 2**-7
    if backend := os.environ.get("BACKEND"):
        run = torch.compile(model, fullgraph=True, backend=backend)
        y = run(x)
        assert_same([y + 0, torch.autograd.grad(y, x, dy)[0] + 0], [out, ours[1] + 0])

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with mock.patch.object(weights, "quantize", wraps=dualpath.quantize) as quantize:
            for each in (model, run, model):
                each(x).backward(dy)
        optimizer.step()
        optimizer.zero_grad()
    assert quantize.call_count == 2
    plain.load_state_dict({name: x.full_tensor() for name, x in model.state_dict().items()})
    with CommDebugMode() as communication:
        out = model(x) + 0
    assert communication.get_total_counts() == 1 and relative_error(out, plain(x)) < 2**-7


def experts_by_features(mesh):
    a, b, offsets = normal(24, 32), normal(2, 32, 64), ints([5, 24])
    shards = distribute_tensor(b.detach(), mesh, [Shard(2)]).requires_grad_()
    ours = dualpath.grouped_gemm(a, shards, offsets, recipe="mxfp8").full_tensor()
    expected = dualpath.grouped_gemm(a, b, offsets, recipe="mxfp8")
    for out in (ours, expected):
        out.square().sum().backward()
    assert_same((ours, shards.grad.full_tensor()), (expected, b.grad))


def moe_by_experts(mesh):
    """Each expert is quantized alone, so its gradient is the same on its own rank."""
    layer = Layer.of(tokens=12, hidden=32, inner=32, ids="uniform", recipe="blockfp8")
    dout = layer.upstream()
    expected, gradients = layer.gradients(dout)
    shards = {
        name: distribute_tensor(layer.given[name], mesh, [Shard(0)]).requires_grad_()
        for name in ("up", "down")
    }
    out = layer.run(**shards).full_tensor()
    out.backward(dout)
    assert relative_error(out, expected) < 2**-7
    assert_same([x.grad.full_tensor() for x in shards.values()], [gradients[x] for x in shards])


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=300), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    sharded = fsdp, fsdp_in_micro_batches, fsdp_refills, fsdp_over_tensor_parallel
    for case in (*sharded, tensor_parallel, experts_by_features, moe_by_experts):
        torch.manual_seed(0)
        case(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
