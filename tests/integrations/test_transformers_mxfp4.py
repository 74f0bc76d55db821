"""gpt-oss from an MXFP4 checkpoint, against transformers' expansion of the same file."""

import copy
import json
import os
import pickle
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import dualpath
from dualpath import dispatch
from tests.support import DEVICE, run_ranks
from tests.support.models import (
    EXPERTS,
    SIZES,
    assert_as_accurate,
    generated_logits,
    padding,
    tokens,
    transformers,
)

FILE = "model.safetensors"
_UNQUANTIZED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny checkpoint with the names, shapes and config of the published ones."""
    torch.manual_seed(0)
    path, config = tmp_path_factory.mktemp("gpt-oss"), transformers.GptOssConfig(**SIZES, **EXPERTS)
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(path)
    tensors = load_file(path / FILE)
    for name in [x for x in tensors if x.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, rows = tensors.pop(name).shape
        grid = experts, rows, depth // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, grid, dtype=torch.uint8)
        tensors[f"{name}_bias"].normal_()
    save_file(tensors, path / FILE, {"format": "pt"})
    fields = json.loads((path / "config.json").read_text())
    fields["quantization_config"] = dict(quant_method="mxfp4", modules_to_not_convert=_UNQUANTIZED)
    (path / "config.json").write_text(json.dumps(fields))
    return path


def load(folder, implementation="dualpath", dtype=torch.bfloat16, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation=implementation, **options
    ).to(DEVICE)


def expanded(folder, implementation="eager"):
    given = transformers.Mxfp4Config(dequantize=True)
    return load(folder, implementation, quantization_config=given)


def three(folder):
    plain = expanded(folder)
    return load(folder), plain, copy.deepcopy(plain).float()


def test_it_runs_without_expanding_its_experts(folder):
    models, ids, formats = three(folder), tokens(3, 13), []
    with dispatch.watching(lambda _, args: formats.append((args.up.format, args.down.format))):
        models[0](ids)
    assert formats == [(dualpath.MXFP4(), dualpath.MXFP4())] * 2
    on_disk = sum(x.nbytes for x in load_file(folder / FILE).values())
    assert sum(x.nbytes for x in models[0].parameters()) < 1.02 * on_disk
    assert_as_accurate(models, lambda model: generated_logits(model, ids, padding("left")))


def test_gradients_pass_through_the_experts(folder):
    ids = tokens(3, 13)

    def run(model):
        logits = model(ids).logits
        return logits, *torch.autograd.grad(logits.square().mean(), model.model.embed_tokens.weight)

    assert_as_accurate(three(folder), run)


def test_it_saves_the_checkpoint_that_it_loaded(folder, tmp_path):
    model, original, ids = load(folder), load_file(folder / FILE), tokens(2, 5)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / FILE), original, rtol=0, atol=0)
    twin = pickle.loads(pickle.dumps(model))
    for parameter in twin.parameters():
        parameter.data.zero_()
    twin.load_state_dict(original)
    for other in (twin, load(tmp_path)):
        assert torch.equal(other(ids).logits, model(ids).logits)


@pytest.mark.exhaustive
def test_a_compiled_model(folder):
    ids, (ours, plain, exact) = tokens(2, 5), three(folder)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_as_accurate((compiled, plain, exact), lambda m: [m(ids, use_cache=False).logits])


def test_an_fp32_model(folder, path):
    ids, models = tokens(2, 5), (load(folder, dtype=torch.float32), *three(folder)[1:])
    assert_as_accurate(models, lambda model: [model(ids).logits])


def test_asking_for_expanded_weights_is_honoured(folder):
    assert expanded(folder, "dualpath").model.layers[0].mlp.experts.down_proj.is_floating_point()


def test_misshapen_scales_are_refused(folder, tmp_path):
    tensors, name = load_file(folder / FILE), "model.layers.1.mlp.experts.down_proj_scales"
    save_file(tensors | {name: tensors[name][..., :2].clone()}, tmp_path / FILE, {"format": "pt"})
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    # The newer releases of transformers notice first, and name the tensor in their report.
    with pytest.raises((ValueError, RuntimeError), match=f"{name} has shape|mismatched_sizes"):
        load(tmp_path)


@pytest.mark.exhaustive
@pytest.mark.offline
def test_expert_parallelism_divides_the_blocks_and_the_scales(folder):
    pytest.importorskip("accelerate", reason="transformers needs it to distribute a model")
    run_ranks(__name__, 2, folder)


@torch.no_grad()
def _one_rank(rank, folder):
    from transformers.distributed import DistributedConfig

    ids = torch.arange(1, 14)[None]
    expected = load(folder)(ids).logits.float()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    plan = DistributedConfig(tp_size=2, enable_expert_parallel=True)
    model = load(folder, distributed_config=plan)
    assert len(model.model.layers[0].mlp.experts.down_proj_scales.to_local()) == 1
    # Each rank rounds its part of the sum to BF16.
    assert (model(ids).logits - expected).norm() < 0.03 * expected.norm()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _one_rank(int(sys.argv[1]), sys.argv[2])
