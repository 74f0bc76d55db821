"""`QuantizedTensor.from_checkpoint`, through safetensors files and against the makers' decoders."""

import dataclasses
import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8, QuantizedTensor
from tests.support import DEVICE
from tests.support.quantize import E4M3, E5M2, assert_same_bits

FP32, E8M0 = torch.float32, torch.float8_e8m0fnu
PAIRS = [(f"experts.{i}.gate_proj", f"experts.{i}.up_proj") for i in range(3)]
NAMES = {"one": PAIRS[0][0], "stack": [gate for gate, _ in PAIRS], "pairs": PAIRS}


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


@pytest.fixture
def saved(tmp_path):
    """Writes tensors to a file, and reads a weight from it in both ways."""

    def read(tensors, name):
        # Loaded tensors may be views of their file, so each gets a new one.
        save_file(tensors, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors")
        qt = QuantizedTensor.from_checkpoint(load_file(path, str(DEVICE)), name)
        with safe_open(path, "pt", str(DEVICE)) as file:
            assert_same_bits(QuantizedTensor.from_checkpoint(file, name), qt)
        return qt

    return read


def checkpoint_of(make):
    """Calls `make` for each projection. Returns all the tensors, and the weights by name."""
    tensors, weights = {}, {}
    for name in (name for pair in PAIRS for name in pair):
        own, weights[name] = make()
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in own.items()}
    return tensors, weights


def arranged(weights, name):
    if isinstance(name, str):
        return weights[name]
    experts = ([each] if isinstance(each, str) else each for each in name)
    return torch.stack([torch.cat([weights[part] for part in parts]) for parts in experts])


def decoded(qt):
    return dualpath.dequantize(qt, FP32).cpu()


def gpt_oss(experts=3, rows=40, blocks=3):
    scales = random_bytes(experts, rows, blocks, low=20, high=235)
    return {"w_blocks": random_bytes(experts, rows, blocks, 16), "w_scales": scales}


def test_gpt_oss(saved, path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = gpt_oss()
    qt = saved(tensors, "w")
    assert (qt.format, qt.shape) == (MXFP4(), (3, 40, 96))
    theirs = convert_moe_packed_tensors(*tensors.values(), dtype=FP32)
    assert_same_bits(decoded(qt), theirs.mT.contiguous())


def test_one_tensor_is_not_copied():
    tensors = gpt_oss()
    qt = QuantizedTensor.from_checkpoint(tensors, "w")
    assert qt.rowwise_data.data_ptr() == tensors["w_blocks"].data_ptr()


def transformers_decodes(weight, scales, block):
    """Its decoder infers the block from the shapes, so partial blocks are padded first."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    per_byte = 2 if weight.dtype == torch.int8 else 1
    rows, columns = len(scales) * block[0], scales.shape[1] * block[1] // per_byte
    padded = torch.zeros(rows, columns, dtype=torch.uint8)
    padded[: len(weight), : weight.shape[1]] = weight.view(torch.uint8)
    values = Fp8Dequantize(None)._dequantize_one(padded.view(weight.dtype), scales, FP32)
    return values[: len(weight), : per_byte * weight.shape[1]]


def block_scaled(shape, block=(128, 128), scale_dtype=FP32, dtype=E4M3):
    grid = [-(-size // length) for size, length in zip(shape, block, strict=True)]
    if scale_dtype.itemsize == 1:
        scales = random_bytes(*grid, low=100, high=150).view(scale_dtype)
    else:
        scales = torch.rand(grid).to(scale_dtype)
    if dtype == torch.int8:
        weight = random_bytes(shape[0], shape[1] // 2).view(dtype)
    else:
        weight = (50 * torch.randn(shape)).to(dtype)
    tensors = {"weight": weight, "weight_scale_inv": scales}
    return tensors, transformers_decodes(weight, scales, block)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("scale_dtype", [FP32, torch.bfloat16, torch.uint8, E8M0], ids=str)
@pytest.mark.parametrize("shape", [(256, 640), (192, 200)], ids=["whole", "partial"])
def test_block_fp8(saved, names, scale_dtype, shape):
    tensors, weights = checkpoint_of(lambda: block_scaled(shape, scale_dtype=scale_dtype))
    qt = saved(tensors, NAMES[names])
    straddles = names != "one" and shape[0] % 128
    assert qt.format == BlockFP8((1 if straddles else 128, 128))
    assert_same_bits(decoded(qt), arranged(weights, NAMES[names]))


@pytest.mark.parametrize(
    ("fmt", "block", "scale_dtype", "dtype", "suffix"),
    [
        (MXFP4(), (1, 32), E8M0, torch.int8, "scale"),
        (MXFP8(), (1, 32), torch.uint8, E4M3, "weight_scale_inv"),
        (BlockFP8(dtype=E5M2), (1, 128), FP32, E5M2, "weight_scale"),
    ],
    ids=str,
)
def test_other_blocks_and_suffixes(saved, fmt, block, scale_dtype, dtype, suffix):
    tensors, weights = checkpoint_of(lambda: block_scaled((40, 160), block, scale_dtype, dtype))
    qt = saved({k.replace("weight_scale_inv", suffix): v for k, v in tensors.items()}, PAIRS)
    assert qt.format == fmt
    assert_same_bits(decoded(qt), arranged(weights, PAIRS))


def compressed(preset="NVFP4A16", rows=40, columns=96):
    """What compressed-tensors writes for a weight of its own size, and what it decodes."""
    pytest.importorskip("compressed_tensors", reason="the test extra installs it")
    from compressed_tensors.compressors import MXFP4PackedCompressor, NVFP4PackedCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    weight = (torch.randn(rows, columns) * 2 ** (8 * torch.rand(()) - 6)).bfloat16()
    blocks, state = weight.unflatten(1, (-1, scheme.weights.group_size)), {"weight": weight}
    compressor = MXFP4PackedCompressor if "MX" in preset else NVFP4PackedCompressor
    if "MX" not in preset:
        state["weight_global_scale"] = generate_gparam(weight.min().float(), weight.max().float())
    overall = state.get("weight_global_scale")
    bounds = blocks.amin(2), blocks.amax(2)
    state["weight_scale"], _ = calculate_qparams(*bounds, scheme.weights, overall)
    tensors = compressor.compress(state, scheme)
    # Its `decompress` takes these steps in BF16.
    elements = unpack_fp4_from_uint8(tensors["weight_packed"], rows, columns, FP32)
    scales = compressor._decompress_scale(tensors["weight_scale"], FP32)
    values = dequantize(elements, scales, args=scheme.weights, global_scale=overall, dtype=FP32)
    assert (values - weight).norm() < 0.2 * weight.float().norm()
    return tensors, values


def model_opt(rows=40, columns=96):
    """torchao's NVFP4 has ModelOpt's arithmetic, with a tensor scale that multiplies."""
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    weight = torch.randn(rows, columns) * 2 ** (8 * torch.rand(()) - 6)
    theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=weight.abs().max() / 2688)
    tensors = {"weight": theirs.qdata.view(torch.uint8), "weight_scale": theirs.scale}
    tensors |= {"weight_scale_2": theirs.per_tensor_scale, "input_scale": torch.ones(())}
    return tensors, theirs.dequantize(FP32)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("make", [compressed, model_opt])
def test_nvfp4(saved, path, make, names):
    tensors, weights = checkpoint_of(make)
    qt = saved(tensors, NAMES[names])
    assert qt.format == NVFP4()
    assert qt.rowwise_amax.shape == {"one": (), "stack": (3,), "pairs": (3, 2)}[names]

    def stored(suffix):
        parts = {name: tensors[f"{name}.{suffix}"].view(torch.uint8) for name in weights}
        return arranged(parts, NAMES[names]).flatten(0, -2)

    data = stored("weight" if make is model_opt else "weight_packed")
    assert torch.equal(qt.rowwise_data.cpu(), data)
    assert torch.equal(qt.rowwise_scales[: len(data), :6].cpu(), stored("weight_scale"))
    # Each decoder multiplies the same three factors, and rounds to FP32 in an order of its own.
    torch.testing.assert_close(decoded(qt), arranged(weights, NAMES[names]), rtol=2**-21, atol=0)


def test_compressed_tensors_mxfp4(saved):
    tensors, weights = checkpoint_of(lambda: compressed("MXFP4A16"))
    assert_same_bits(decoded(saved(tensors, PAIRS)), arranged(weights, PAIRS))


@pytest.mark.parametrize("make", [model_opt, lambda: block_scaled((192, 200))])
def test_a_stored_stack_reads_as_its_matrices_do(make):
    tensors, _ = checkpoint_of(make)
    suffixes = {name.rpartition(".")[2] for name in tensors}
    stack = {
        f"w.{suffix}": torch.stack([tensors[f"{name}.{suffix}"] for name in NAMES["stack"]])
        for suffix in suffixes
    }
    read = QuantizedTensor.from_checkpoint
    assert_same_bits(read(stack, "w"), read(tensors, NAMES["stack"]))


@pytest.mark.parametrize(
    ("make", "suffix"),
    [(model_opt, ".weight"), (compressed, ".weight"), (compressed, ".weight_packed")],
)
def test_the_name_may_have_its_suffix(make, suffix):
    tensors, read = checkpoint_of(make)[0], QuantizedTensor.from_checkpoint
    assert_same_bits(read(tensors, NAMES["one"] + suffix), read(tensors, NAMES["one"]))


@pytest.mark.parametrize(
    "make",
    [
        model_opt,
        lambda *shape: block_scaled(shape),
        lambda *shape: block_scaled(shape, (1, 32), E8M0, torch.int8),
    ],
    ids=["nvfp4", "fp8", "mxfp4"],
)
def test_a_layer_runs_from_what_was_read(saved, path, make):
    hidden, inner, names = 160, 96, NAMES["stack"]
    ups, up_weights = checkpoint_of(lambda: make(inner, hidden))
    downs, down_weights = checkpoint_of(lambda: make(hidden, inner))
    x = torch.randn(7, hidden).bfloat16()
    weights, ids = torch.rand(7, len(names)).topk(2)
    gate, up = (x.float() @ arranged(up_weights, PAIRS).mT).chunk(2, -1)
    every = (torch.nn.functional.silu(gate) * up) @ arranged(down_weights, names).mT
    exact = (every[ids, torch.arange(7)[:, None]] * weights[..., None]).sum(1).double()
    x, ids, weights = (each.to(DEVICE) for each in (x, ids, weights))
    out = dualpath.moe(x, saved(ups, PAIRS), saved(downs, names), ids, weights)
    assert (out.cpu() - exact).norm() < 0.01 * exact.norm()  # It rounds to BF16 a few times.


def fp8():
    return block_scaled((192, 200))


@pytest.mark.parametrize("make", [fp8, compressed, model_opt])
def test_every_missing_or_misshapen_tensor_is_named(make):
    tensors, _ = checkpoint_of(make)
    for name in (x for x in tensors if x.startswith(PAIRS[1][1]) and "input" not in x):
        with pytest.raises(KeyError, match=re.escape(name) + r"\b"):
            QuantizedTensor.from_checkpoint({k: v for k, v in tensors.items() if k != name}, PAIRS)
        flat = tensors[name].flatten()
        for wrong, error in (
            (torch.cat([flat, flat]), ValueError),
            (tensors[name].double(), TypeError),
        ):
            with pytest.raises(error, match=re.escape(name) + " has"):
                QuantizedTensor.from_checkpoint(tensors | {name: wrong}, PAIRS)


def changed(**others):
    return gpt_oss() | others


@pytest.mark.parametrize(
    ("tensors", "name", "error", "message"),
    [
        (changed(), "v", KeyError, r"no v_blocks or v.weight_packed or v.weight\b"),
        ({"w_blocks": gpt_oss()["w_blocks"]}, "w", KeyError, "no w_scales, which w_blocks needs"),
        (changed(w_scales=random_bytes(3, 3, 40)), "w", ValueError, r"w_scales .* \(3, 40, 3\)"),
        (changed(w_blocks=random_bytes(3, 40, 48)), "w", ValueError, "w_blocks has shape"),
        (changed(w_scales=torch.ones(3, 40, 3)), "w", TypeError, "w_scales has dtype"),
        (changed(), ["w", "w"], ValueError, "a stack already"),
        (changed(), [], TypeError, r"name is \[\]"),
        (changed(), [("w", 1)], TypeError, "name is"),
        (changed(), ["w", ("w", "w")], ValueError, "lengths must be equal"),
        ("model.safetensors", "w", TypeError, "tensors is a str"),
        ({"w.weight": torch.ones(4, 4)}, "w", TypeError, "w.weight has dtype torch.float32"),
        (changed(**{"w.weight_zero_point": torch.ones(1)}), "w", ValueError, "weight_zero_point"),
        (
            {"w.weight": torch.ones(4, 256).to(E4M3), "w.weight_scale": torch.ones(4, 1)},
            "w",
            ValueError,
            r"w.weight_scale has shape \(4, 1\); it must be \(1, 2\) for blocks of 128 x 128",
        ),
    ],
)
def test_bad_input(tensors, name, error, message):
    with pytest.raises(error, match=message):
        QuantizedTensor.from_checkpoint(tensors, name)


def test_unlike_experts_are_both_named():
    shapes = iter([(128, 128)] * 5 + [(128, 256)])
    tensors, _ = checkpoint_of(lambda: block_scaled(next(shapes)))
    with pytest.raises(ValueError, match=r"experts.2.up_proj is .* but experts.0.gate_proj is"):
        QuantizedTensor.from_checkpoint(tensors, PAIRS)


def test_the_amaxes_of_a_matrix_must_divide_its_rows():
    qt = dualpath.quantize(torch.ones(2, 8, 16), NVFP4())
    with pytest.raises(ValueError, match=r"shape \(2, 3\); its columns must divide .* 8 rows"):
        dualpath.dequantize(dataclasses.replace(qt, rowwise_amax=torch.ones(2, 3)))
