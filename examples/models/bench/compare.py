"""Times a Gemma 2 with random weights on fusegraph and on transformers under torch.compile.

Both run in bfloat16 at batch 1, are timed by the wall clock up to logits on the
host, and are checked against transformers' uncached float32 forward pass.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable

import torch
import transformers as hf

ROUNDS = 7  # the medians leave out the first rounds, which compile


def make(layers: int, prompt: int, device: str) -> hf.Gemma2ForCausalLM:
    """The widths are those of Gemma 2 2B, and the window is half the prompt."""
    config = hf.Gemma2Config(num_hidden_layers=layers, vocab_size=32000, sliding_window=prompt // 2)
    with torch.device(device):
        model: hf.Gemma2ForCausalLM = hf.Gemma2ForCausalLM(config).to(torch.bfloat16).eval()
    return model


def peer(folder: str, tokens: torch.Tensor, prompt: int) -> Callable[[], tuple[float, float, torch.Tensor]]:
    """Compiles the peer, and returns what measures it. SDPA leaves out the scores' soft cap, in its favour."""
    model = hf.Gemma2ForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="sdpa")
    model.to(tokens.device)
    cache = hf.StaticCache(config=model.config, max_cache_len=tokens.shape[1])
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]

    def forward(new: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(new, position_ids=at, past_key_values=cache, logits_to_keep=1).logits
        return logits

    forward(tokens[:, :prompt], positions[:, :prompt])  # allocates the cache, which must not happen in a CUDA graph
    prefill, decode = (
        torch.compile(forward),
        torch.compile(forward, mode="reduce-overhead"),
    )

    def measure() -> tuple[float, float, torch.Tensor]:
        prefills: list[float] = []
        decodes: list[float] = []
        for _ in range(ROUNDS):
            cache.reset()
            for first in [0, *range(prompt, tokens.shape[1])]:
                step, times, end = (decode, decodes, first + 1) if first else (prefill, prefills, prompt)
                new, at = tokens[:, first:end].clone(), positions[:, first:end].clone()
                start = time.perf_counter()
                logits = step(new, at).cpu()
                times.append((time.perf_counter() - start) * 1e6)
        return (
            statistics.median(prefills),
            statistics.median(decodes),
            logits.flatten().float(),
        )

    measure()
    return measure


def report(name: str, prefill: float, decode: float, logits: torch.Tensor, exact: torch.Tensor) -> None:
    print(
        f"| {name} | {prefill:.0f} | {decode:.0f} | {(logits - exact).norm() / exact.norm():.1e} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="built from this folder's Go program")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--following", type=int, default=32)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        make(args.layers, args.prompt, args.device).save_pretrained(folder)
        wide = hf.Gemma2ForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        tokens = torch.randint(
            wide.config.vocab_size,
            (1, args.prompt + args.following),
            device=args.device,
        )
        exact = wide.to(args.device)(tokens, logits_to_keep=1).logits.flatten().cpu()
        measure = peer(folder, tokens, args.prompt)

        print("| By | Prefill, µs | Decode, µs a token | Error of the last logits |\n| --- | --- | --- | --- |")
        report("transformers, torch.compile", *measure(), exact)
        listed = tokens[0].tolist()
        job = json.dumps(
            {
                "Prompt": listed[: args.prompt],
                "Following": listed[args.prompt :],
                "Rounds": ROUNDS,
            }
        )
        ours = json.loads(
            subprocess.check_output(
                [args.binary, "-model", folder, "-device", args.device],
                input=job,
                text=True,
            )
        )
        report(
            "fusegraph",
            ours["PrefillMicros"],
            ours["DecodeMicros"],
            torch.tensor(ours["Logits"]),
            exact,
        )


if __name__ == "__main__":
    main()
