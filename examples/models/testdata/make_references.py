"""Writes what transformers computes, for the tests of examples/models. Run it in this folder."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
import transformers as hf

PROMPTS = [
    "Translate English to German: The house is wonderful, and the garden behind it is full of old apple trees.",
    "Answer step by step: Tom has 3 boxes with 4 pencils each. He gives 5 pencils away. How many are left?",
]
SENTENCES = [
    "A cat sleeps.",
    "The kitten is taking a long nap in the afternoon sun, on the windowsill.",
    "Interest rates rose again.",
]
# Longer than ModernBERT's window of 64 tokens to either side.
MASKED = "Paris is the [MASK] of France. " + " ".join(SENTENCES * 6) + " The river Seine flows through [MASK]."


def save(name: str, reference: dict[str, object]) -> None:
    Path(name + ".json").write_text(json.dumps({"transformers": hf.__version__, **reference}) + "\n")


def rounded(rows: torch.Tensor) -> list[list[float]]:
    return [[round(x, 6) for x in row] for row in rows.tolist()]


def t5() -> None:
    name = "google/flan-t5-small"
    words, model = (
        hf.AutoTokenizer.from_pretrained(name),
        hf.T5ForConditionalGeneration.from_pretrained(name),
    )
    answers = [model.generate(**words(p, return_tensors="pt"), max_new_tokens=48, do_sample=False)[0] for p in PROMPTS]
    save(
        "t5",
        {
            "texts": PROMPTS,
            "answers": [words.decode(a, skip_special_tokens=True) for a in answers],
        },
    )


def minilm() -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = hf.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    states = hf.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    embeddings = torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))
    save("minilm", {"texts": SENTENCES, "rows": rounded(embeddings)})


def modernbert() -> None:
    name = "answerdotai/ModernBERT-base"
    words = hf.AutoTokenizer.from_pretrained(name)
    tokens = words(MASKED, return_tensors="pt").input_ids
    places = (tokens[0] == words.mask_token_id).nonzero()[:, 0]
    logits = hf.AutoModelForMaskedLM.from_pretrained(name)(tokens).logits[0, places]
    tokens[0, places] = logits.argmax(-1)
    filled = words.decode(tokens[0], skip_special_tokens=True)
    save(
        "modernbert",
        {
            "texts": [MASKED],
            "answers": [filled],
            "places": places.tolist(),
            "rows": rounded(logits[:, :500]),
        },
    )


def draws() -> Iterator[float]:
    """The numbers that its namesake in weights_test.go gives too. Each is exact in bfloat16."""
    state = 0
    while True:
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        yield (state >> 56) / 256 - 0.5


def gemma() -> None:
    """A small Gemma 2 with random weights, large enough that both soft caps bend."""
    torch.manual_seed(0)
    config = hf.Gemma2Config(
        vocab_size=40,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        sliding_window=6,
        query_pre_attn_scalar=12,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=4.0,
        max_position_embeddings=64,
    )
    config.save_pretrained("gemma")
    exact, numbers = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval(), draws()
    for _, weight in sorted(exact.named_parameters()):
        weight.copy_(torch.tensor(list(islice(numbers, weight.numel()))).view_as(weight))
    tokens = torch.randint(config.vocab_size, (2, 20))
    save(
        "gemma",
        {
            "tokens": tokens.tolist(),
            "rows": rounded(exact(tokens).logits.flatten(0, 1)),
        },
    )


if __name__ == "__main__":
    with torch.no_grad():
        for make in (gemma, t5, minilm, modernbert):
            make()
