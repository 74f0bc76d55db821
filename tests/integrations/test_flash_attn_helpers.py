"""flash-attn's `bert_padding` and `layers.rotary`."""

import pytest
import torch

from dualpath.integrations.flash_attn import bert_padding
from dualpath.integrations.flash_attn.layers import rotary
from tests.support import DEVICE, assert_same, ints, prefix


def leaf(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def tables(positions=20, pairs=4):
    angles = 6 * torch.rand(positions, pairs, device=DEVICE)
    return angles.cos(), angles.sin()


def turned(x, cos, sin, positions, interleaved=False):
    return rotary.apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved)


def assert_close_with_gradients(out, x, expected, source):
    dout = torch.randn_like(out)
    torch.testing.assert_close(
        (out, torch.autograd.grad(out, x, dout)),
        (expected, torch.autograd.grad(expected, source, dout)),
    )


def test_unpadding_and_padding_again():
    x, mask = leaf(2, 4, 3), ints([[0, 1, 1, 0], [1, 0, 0, 0]])
    unused = ints([[0, 0, 0, 1], [0, 0, 0, 0]])
    packed, indices, cu, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert_same(
        (indices.tolist(), cu, longest, used), ([1, 2, 3, 4], prefix([3, 1]), 3, ints([2, 1]))
    )
    assert_same(packed, x[(mask + unused).bool()])
    padded = bert_padding.pad_input(packed, indices, 2, 4)
    assert_close_with_gradients(padded, x, x * (mask + unused)[..., None], x)
    with pytest.raises(ValueError, match=r"the mask has shape \(2, 3\)"):
        bert_padding.unpad_input(x, mask[:, 1:])


def test_unpadding_rows_of_several_sequences():
    x, lengths = leaf(2, 4, 3), ints([[1, 2, 0, 0], [2, 0, 0, 0]])
    packed, indices, cu, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert_same((indices.tolist(), cu, longest), ([0, 1, 2, 4, 5], prefix([1, 2, 2]), 2))
    assert_same(
        (packed, x.flatten(0, 1)), bert_padding.index_first_axis_residual(x.flatten(0, 1), indices)
    )


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])]
)
def test_the_plain_rotation_turns_the_first_pair_by_a_right_angle(interleaved, expected):
    x, cos, sin = torch.arange(1.0, 6).view(1, 1, 1, 5), *torch.tensor([[[0.0, 1]], [[1, 0]]])
    assert rotary.apply_rotary_emb_torch(x, cos, sin, interleaved).flatten().tolist() == expected


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [3, [2, 9]])
@pytest.mark.parametrize("packed", [False, True])
def test_apply_rotary_emb(packed, offsets, inplace):
    x, (cos, sin) = leaf(*((10,) if packed else (2, 5)), 3, 12), tables()
    source, lengths = x.detach().clone().requires_grad_(), [7, 3] if packed else [5, 5]
    starts = [offsets] * 2 if isinstance(offsets, int) else offsets
    positions = ints([a + i for a, n in zip(starts, lengths, strict=True) for i in range(n)])
    expected = turned(source, cos, sin, positions.view(x.shape[:-2]), packed)
    options = dict(seqlen_offsets=ints(offsets) if starts is offsets else offsets, inplace=inplace)
    options |= dict(interleaved=packed, cu_seqlens=prefix(lengths) if packed else None)
    out = rotary.apply_rotary_emb(x, cos, sin, **options)
    assert_close_with_gradients(out, x, expected, source)
    assert_same(x, out if inplace else source)
    torch.testing.assert_close(
        rotary.apply_rotary(out, cos, sin, conjugate=True, **options), source
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_views_of_one_projection_are_rotated_in_place(compiled):
    def step(x):
        q, k = (2 * x).unbind(2)
        q, k = (rotary.apply_rotary_emb(y, cos, sin, inplace=True) for y in (q, k))
        return q * k.flip(1)

    x, (cos, sin) = leaf(2, 5, 2, 3, 8), tables()
    q, k = (turned(y, cos, sin, slice(5)) for y in (2 * x).unbind(2))
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    assert_close_with_gradients(run(x), x, q * k.flip(1), x)


@pytest.mark.parametrize("own_tables", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_qkv_in_place(grouped, own_tables):
    qkv, for_q = leaf(2, 5, *((6,) if grouped else (3, 2)), 8), tables()
    source, for_k = qkv.detach().clone().requires_grad_(), tables() if own_tables else for_q
    q, k, v = source.split([4, 1, 1], 2) if grouped else source.unbind(2)
    parts = turned(q, *for_q, slice(2, 7)), turned(k, *for_k, slice(2, 7)), v
    out = rotary.apply_rotary_emb_qkv_(
        qkv, *for_q, *for_k * own_tables, seqlen_offsets=2, num_heads_q=4 if grouped else None
    )
    assert out.data_ptr() == qkv.data_ptr()
    assert_close_with_gradients(out, qkv, (torch.cat if grouped else torch.stack)(parts, 2), source)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_makes_scores_depend_on_distance_alone(scale_base):
    module = rotary.RotaryEmbedding(8, base=100, scale_base=scale_base, device=DEVICE)
    with torch.inference_mode():
        module(torch.zeros(1, 2, 3, 1, 8, device=DEVICE))
    qkv = torch.zeros(1, 6, 3, 1, 8, device=DEVICE)
    qkv[..., 1] = 1  # Feature 1 turns by 100 ** -0.25 a token.
    q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), seqlen_offset=3)
    assert_same(module(qkv, seqlen_offset=ints([3])), torch.cat([q[:, :, None], kv], 2))
    distance = torch.arange(6.0, device=DEVICE)[:, None] - torch.arange(6, device=DEVICE)
    decay = (0.65 / 1.4) ** (distance / scale_base) if scale_base else 1
    scores = q[0, :, 0] @ kv[0, :, 0, 0].T
    torch.testing.assert_close(scores, (distance * 100**-0.25).cos() * decay)
    assert module.state_dict() == {}


def test_bad_input_is_named():
    x, (cos, sin) = leaf(2, 5, 3, 8), tables()
    with pytest.raises(ValueError, match="positions 16 to 20, but cos has 20 rows"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=16)
    with pytest.raises(ValueError, match="seqlen_offsets has shape"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=ints([1]))
    with pytest.raises(ValueError, match="num_heads_q is None"):
        rotary.apply_rotary_emb_qkv_(x, cos, sin)
    with pytest.raises(ValueError, match="needs max_seqlen"):
        rotary.RotaryEmbedding(8)(x, seqlen_offset=ints([1, 2]))
