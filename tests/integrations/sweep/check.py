"""Compares one architecture on dualpath with the same weights on eager attention."""

import contextlib
import copy
import functools
import itertools
import signal
import traceback
import warnings
from unittest import mock

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto import modeling_auto

import dualpath
from dualpath import dispatch
from dualpath.runtime import notices
from tests.integrations.sweep import configs, inputs

FAULTS = ("differs", "crashes")
# Rounding Q, K, V and the output to FP16 moves a model's results by about 0.1%.
# A model that is more sensitive gets three times what the same rounding does to eager attention.
TOLERANCE = 0.01

_MOST_PARAMETERS, _SECONDS = 65e6, 60
_HEADS = (
    "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"
)  # fmt: skip


@functools.cache
def classes():
    """The names of each model type's classes. Those that can generate come first."""
    mappings = [f"MODEL_FOR_{x}_MAPPING_NAMES" for x in _HEADS] + ["MODEL_MAPPING_NAMES"]
    mappings += sorted(x for x in vars(modeling_auto) if x.endswith("_MAPPING_NAMES"))
    found = {}
    for mapping in mappings:
        if mapping.startswith("MODEL_"):
            for kind, names in getattr(modeling_auto, mapping).items():
                found.setdefault(kind, []).append(names if isinstance(names, str) else names[0])
    return {kind: list(dict.fromkeys(names))[:2] for kind, names in sorted(found.items())}


def check(kind):
    """A record whose "verdict" sums up what happened to this model type."""
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with mock.patch.object(notices, "_warned", set()):
                record = _check(kind, caught)
    except _TooSlow:
        record = {"verdict": "not built", "cause": f"it takes over {_SECONDS} CPU-seconds"}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return {"kind": kind} | record


class _TooSlow(BaseException):
    pass


def _give_up(*_):
    raise _TooSlow


def _cause(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return f"{type(error).__name__} at {place}: {' '.join(str(error).split())[:160]}"


def _check(kind, caught):
    plain, make_config, batch = _working_model(kind)
    if plain is None:
        return batch
    record = {"class": type(plain).__name__}
    try:
        ours = type(plain)._from_config(make_config(), attn_implementation="dualpath")
    except dualpath.UnsupportedError as error:
        return record | {"verdict": "refused at load", "cause": str(error)}
    except Exception as error:
        return record | {"verdict": "crashes", "cause": _cause(error)}
    at_load = _fallbacks(caught)
    for mine, theirs in zip(ours.buffers(), plain.buffers(), strict=True):
        mine.copy_(theirs)

    ops = set()
    with dispatch.watching(lambda op, _: ops.add(op.name)):
        results = {name: _outcome(test, ours, plain, batch) for name, test in _TESTS.items()}
    results = {name: x for name, x in results.items() if x}
    fallbacks = _fallbacks(caught)
    verdict = next((x for x in FAULTS for y in results.values() if y.startswith(x)), None)
    if not verdict and ops:
        verdict = "runs on dualpath in part" if fallbacks else "runs on dualpath"
    elif not verdict:
        verdict = "falls back" if fallbacks else "never calls dualpath"
        verdict = "stays on its own attention" if at_load else verdict
    record |= {"verdict": verdict, "inputs": list(batch), "tests": results}
    return record | {"fallbacks": fallbacks}


def _fallbacks(caught):
    ours = (x for x in caught if x.category is dualpath.FallbackWarning)
    return sorted({str(x.message).partition("this): ")[2] for x in ours})


def _working_model(kind):
    """The smallest model that runs on eager attention, its configuration's maker, and a batch."""
    failures = {}
    try:
        makers = list(configs.candidates(kind))
    except Exception as error:
        return None, None, {"verdict": "not built", "cause": _cause(error)}
    for make_config, name in itertools.product(makers, classes()[kind]):
        torch.manual_seed(0)
        try:
            build = functools.partial(
                getattr(transformers, name)._from_config, attn_implementation="eager"
            )
            with torch.device("meta"):
                size = build(make_config()).num_parameters()
            if size > _MOST_PARAMETERS:
                raise MemoryError(f"it still has {size} parameters")
            model = build(make_config()).eval()
            _randomize(model)
            batches = list(inputs.candidates(model))
        except Exception as error:
            failures.setdefault("not built", _cause(error))
            continue
        causes = []
        for batch in batches:
            try:
                with torch.no_grad():
                    if _result(model, batch).isfinite().all():
                        return model, make_config, batch
                causes.append("its result is not finite")
            except Exception as error:
                causes.append(_cause(error))
        causes.append("the sweep can't make its inputs")
        failures.setdefault("fails under eager", causes[0])
        if not batches and name == classes()[kind][-1]:
            break
    verdict = min(failures)
    return None, None, {"verdict": verdict, "cause": failures[verdict]}


@torch.no_grad()
def _randomize(model):
    """Default weights make attention uniform, or gate it off, which would hide a wrong mask."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            if parameter.ndim > 1 and parameter[0].numel() > 1:
                fan_in = parameter.shape[-1] if parameter.ndim < 4 else parameter[0].numel()
                parameter.normal_(0, 0.7 * fan_in**-0.5)
            elif parameter.abs().max() < 0.01:
                parameter.normal_(0, 0.2)


def _result(model, batch):
    """The main outputs, less those at padding, as one vector."""
    torch.manual_seed(1)  # Some models add noise, or hide random patches.
    outputs = model(**batch)
    if isinstance(outputs, dict):
        main = [x for x in ("last_hidden_state", "logits") if outputs.get(x) is not None]
        outputs = [outputs[x] for x in main[:1]] or [
            x for name, x in outputs.items() if "attentions" not in name
        ]
    mask, parts = batch.get("attention_mask"), []
    for x in torch.utils._pytree.tree_leaves(outputs):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            is_padded = mask is not None and x.shape[:2] == mask.shape
            parts.append((x[mask.bool()] if is_padded else x).flatten().float())
    result = torch.cat(parts)
    return result.where(result > -1e30, 0) if not result.isnan().any() else result


@contextlib.contextmanager
def _only_attention_in_fp16():
    """Everything else stays in FP32, so that a small fault isn't lost in the model's rounding."""

    find = ALL_ATTENTION_FUNCTIONS.get_interface

    def rounded(name, default, module, query, key, value, *args, **options):
        # With a tensor for a mask it falls back, and FP16 couldn't hold an FP32 mask.
        mask = args[0] if args else options.get("attention_mask")
        narrow = name == "dualpath" and not isinstance(mask, torch.Tensor)
        operands = [x.half() if narrow else x.half().float() for x in (query, key, value)]
        out, weights = find(name, default)(module, *operands, *args, **options)
        return out.half().to(value.dtype), weights

    with mock.patch.object(
        ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *x: functools.partial(rounded, *x)
    ):
        yield


def _outcome(test, ours, plain, batch):
    """A test gives a function of a model, and any more whose results are right too."""
    runs = test(plain, batch)
    if not runs:
        return None
    state = copy.deepcopy(plain.state_dict())  # Training updates some buffers.
    ours.load_state_dict(state)
    try:
        expected = runs[0](plain.eval())
        if not all(x.isfinite().all() for x in expected):
            return "fails under eager: its result is not finite"
    except Exception as error:
        return f"fails under eager: {_cause(error)}"
    try:
        with contextlib.nullcontext() if test is _in_bf16 else _only_attention_in_fp16():
            found = runs[0](ours.eval())
    except Exception as error:
        return f"crashes: {_cause(error)}"
    error = _error(found, expected)
    for run in runs[1:]:
        with contextlib.suppress(Exception):
            if _error(found, run(plain)) < TOLERANCE:
                return "matches with its sequences kept apart"
    if error < TOLERANCE:
        return "matches"
    plain.load_state_dict(state)
    with _only_attention_in_fp16():
        rounding = _error(runs[0](plain.eval()), expected)
    if rounding == torch.inf:
        return "fails under eager: its result overflows in FP16"
    if error < 3 * rounding:
        return "matches"
    plain.load_state_dict(state)
    with contextlib.suppress(Exception), _only_attention_in_fp16():
        if _error(found, runs[0](_on_sdpa(plain).eval())) < TOLERANCE:
            return "matches sdpa, which differs from eager"
    return f"differs: by {error:.3f}"


def _on_sdpa(model):
    twin = copy.deepcopy(model)
    for part in twin.modules():
        if getattr(part, "_supports_sdpa", False):
            part.config._attn_implementation_internal = "sdpa"
    return twin


def _error(found, expected):
    pairs = list(zip(found, expected, strict=True))
    if any(x.shape != y.shape for x, y in pairs):
        return torch.inf
    errors = torch.stack([(x - y).norm() / (y.norm() + 1e-20) for x, y in pairs])
    return errors.nan_to_num(torch.inf).max().item()


def _padded(model, batch):
    return [torch.no_grad()(lambda model: [_result(model, batch)])]


def _gradients(model, batch):
    result = _result(model.train(), batch)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(2))
    wanted = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(result, wanted, weights, materialize_grads=True)
    return [result.detach(), torch.cat([x.flatten().float() for x in gradients])]


def _training(model, batch):
    def run(model):
        # No two implementations drop the same elements. `_in_bf16` leaves dropout on.
        attend = ALL_ATTENTION_FUNCTIONS["dualpath"]
        whole = {"dualpath": lambda *args, **options: attend(*args, **options | {"dropout": 0.0})}
        with (
            mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, whole),
            mock.patch("torch.nn.functional.dropout", lambda x, *_, **__: x),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", _sdpa_keeping_all),
        ):
            transformers.set_seed(1)
            return _gradients(model, batch)

    return [run]


_sdpa = torch.nn.functional.scaled_dot_product_attention


def _sdpa_keeping_all(q, k, v, attn_mask=None, dropout_p=0.0, *args, **options):
    return _sdpa(q, k, v, attn_mask, 0.0, *args, **options)


def _in_bf16(model, batch):
    """A training step as a user runs it, dropout included. It must be finite."""
    batch = {name: x.bfloat16() if x.is_floating_point() else x for name, x in batch.items()}
    return [lambda model: [x * 0 for x in _gradients(model.bfloat16(), batch)]]


def _packed(model, batch, with_prefix=False):
    names = inputs.arguments(model)
    is_text = {"input_ids", "position_ids"} <= names.keys() and "return_loss" not in names
    if not is_text or "decoder_input_ids" in batch:
        return None
    parts = [
        {"input_ids": inputs.tokens(1, n), "position_ids": torch.arange(n)[None]} for n in (8, 4)
    ]
    joined = {name: torch.cat([x[name] for x in parts], 1) for name in parts[0]}
    joined["use_cache"] = False
    if with_prefix:
        prefix = torch.tensor([0, 8, 12], dtype=torch.int32)
        joined |= dict(cu_seq_lens_q=prefix, cu_seq_lens_k=prefix, max_length_q=8, max_length_k=8)
    # Some embeddings and all state-space layers mix tokens, so only attention can be kept apart.
    blocks = torch.block_diag(torch.ones(8, 8), torch.ones(4, 4))[None, None]
    masked = [joined | {"attention_mask": x.log()} for x in (blocks, blocks.tril())]
    return [
        torch.no_grad()(lambda model: [_result(model, joined)]),
        torch.no_grad()(lambda model: [torch.cat([_result(model, x) for x in parts])]),
        *(torch.no_grad()(lambda model, given=x: [_result(model, given)]) for x in masked),
    ]


def _generating(model, batch, cache=None):
    if not model.can_generate() or (cache and not model._can_compile_fullgraph):
        return None
    batch = {name: x for name, x in batch.items() if name != "decoder_input_ids"}
    if "input_ids" in batch and not model.config.is_encoder_decoder:
        shape, shift = batch["input_ids"].shape, inputs.TOKENS - inputs.REAL
        batch = {
            name: torch.stack([x[0], x[1].roll(shift)]) if x.shape == shape else x
            for name, x in batch.items()
        }  # The padding moves to the left.
    options = {"cache_implementation": cache, "disable_compile": True} if cache else {}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 2

    def run(model):
        torch.manual_seed(1)
        # Both models are steered to the same tokens, so that a near tie can't send them apart.
        result = model.generate(
            **batch, **options, max_new_tokens=3, do_sample=False, num_beams=1, pad_token_id=0,
            forced_eos_token_id=None, output_logits=True, return_dict_in_generate=True,
            prefix_allowed_tokens_fn=lambda row, tokens: [20 + row + len(tokens) % 50],
        )  # fmt: skip
        logits = torch.stack(result.logits)
        return [logits.masked_fill(logits < -1e30, 0)]

    return [run]


_TESTS = {
    "padded": _padded,
    "packed": _packed,
    "packed, with cu_seq_lens": functools.partial(_packed, with_prefix=True),
    "generating": _generating,
    "generating, with a static cache": functools.partial(_generating, cache="static"),
    "training": _training,
    "training in BF16": _in_bf16,  # It comes last, since it converts the models.
}
