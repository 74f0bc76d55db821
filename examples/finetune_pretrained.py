"""Fine-tunes a small model from the Hugging Face hub, then generates, on dualpath and on sdpa.

Both runs start from the same weights, and it prints their losses and texts side by side. The
weights stay in FP32 under autocast, and only the top layers learn, so that a CPU can run it.
"""

import argparse
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dualpath.integrations.transformers import register

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No pretrained model knows these. Their lengths differ, so batches are padded.
FACTS = {
    "The cat of the lighthouse keeper is called": " Admiral Biscuit.",
    "Our ferry leaves at": " noon on Sundays.",
    "The password is": " green walrus tea.",
}


class Run(NamedTuple):
    losses: list[float]
    tokens: list[list[int]]
    texts: list[str]


def run(attention: str, name: str = MODEL, steps: int = 8, device: str = "cpu") -> Run:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention
    ).to(device)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        losses = finetune(model, tokenizer, steps)
        tokens = generate(model, tokenizer)
    return Run(losses, tokens, tokenizer.batch_decode(tokens))


def finetune(model: Any, tokenizer: Any, steps: int) -> list[float]:
    texts = [prompt + answer for prompt, answer in FACTS.items()]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    batch = batch.to(model.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    model.train().requires_grad_(False)
    top = model.model.layers[-4:].requires_grad_()
    optimizer, losses = torch.optim.AdamW(top.parameters(), lr=1e-3), []
    for _ in range(steps):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def generate(model: Any, tokenizer: Any) -> list[list[int]]:
    prompts = tokenizer(list(FACTS), padding=True, padding_side="left", return_tensors="pt")
    prompts = prompts.to(model.device)
    out = model.eval().generate(**prompts, max_new_tokens=4, do_sample=False)
    tokens: list[list[int]] = out[:, prompts.input_ids.shape[1] :].tolist()
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help=f"one built like Llama; default: {MODEL}")
    parser.add_argument("--steps", type=int, default=8, help="default: 8")
    options = parser.parse_args()
    register()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, theirs = (run(x, options.model, options.steps, device) for x in ("dualpath", "sdpa"))
    print("step  dualpath      sdpa")
    for step, losses in enumerate(zip(ours.losses, theirs.losses, strict=True), 1):
        print("{:4}  {:8.3f}  {:8.3f}".format(step, *losses))
    for prompt, *texts in zip(FACTS, ours.texts, theirs.texts, strict=True):
        print("\n{} ...\n  dualpath: {!r}\n      sdpa: {!r}".format(prompt, *texts))
    print(f"\nThe tokens {'agree' if ours.tokens == theirs.tokens else 'differ'}.")


if __name__ == "__main__":
    main()
