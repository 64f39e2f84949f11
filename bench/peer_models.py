"""The whole models of the benchmark, in PyTorch. Each takes its weights as a list."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as f
from torch.nn.attention import SDPBackend, sdpa_kernel

from peer_attention import Attend, Sees
from peer_job import DROPOUT


@dataclass(frozen=True)
class Model:
    input: tuple[int, ...]
    weights: list[tuple[tuple[int, ...], float, float]]  # each one's shape, mean and standard deviation
    forward: Callable[[Tensor, list[Tensor], bool, Attend], Tensor]  # the flag turns dropout on


def dense(inputs: int, outputs: int) -> list[tuple[tuple[int, ...], float, float]]:
    return [((outputs, inputs), 0, inputs**-0.5), ((outputs,), 0, 0.1)]


def window(size: dict[str, int]) -> Sees:
    left, right = size["left"], size["right"]

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query + right if left < 0 else (key <= query + right) & (key >= query - left)

    return sees


def window_mask(size: dict[str, int], device: str) -> Tensor:
    i = torch.arange(size["length"], device=device)
    return window(size)(i, i, i[:, None], i)


def masked_attention(size: dict[str, int], device: str) -> Attend:
    """PyTorch's own attention, with the window as a dense mask."""
    mask = window_mask(size, device) if "length" in size else None
    return lambda q, k, v: f.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=q.shape != k.shape)


def reference_attention(size: dict[str, int], device: str) -> Attend:
    """The same in any type, whichever kernel the timed model is held to."""
    masked = masked_attention(size, device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            return masked(q, k, v)

    return attend


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5) * gain).to(x.dtype)


def geglu(joined: Tensor) -> Tensor:
    gate, value = joined.chunk(2, dim=-1)
    return f.gelu(gate, approximate="tanh") * value


def transformer(s: dict[str, int]) -> Model:
    width, ffn, dim = s["width"], s["ffn"], s["dim"]
    parts = [s["heads"] * dim, s["kv_heads"] * dim, s["kv_heads"] * dim]
    gain = ((width,), 1.0, 0.1)
    layer = [gain, dense(width, sum(parts))[0], *dense(parts[0], width), gain, dense(width, 2 * ffn)[0], *dense(ffn, width)]

    def forward(x: Tensor, weights: list[Tensor], drop: bool, attend: Attend) -> Tensor:
        for first in range(0, len(weights), len(layer)):
            gain1, qkv, out, out_bias, gain2, up, down, down_bias = weights[first : first + len(layer)]
            q, k, v = [t.unflatten(-1, (-1, dim)).transpose(1, 2) for t in f.linear(rms_norm(x, gain1), qkv).split(parts, -1)]
            x = x + f.dropout(f.linear(attend(q, k, v).transpose(1, 2).flatten(2), out, out_bias), DROPOUT, drop)
            x = x + f.dropout(f.linear(geglu(f.linear(rms_norm(x, gain2), up)), down, down_bias), DROPOUT, drop)
        return x

    return Model((s["batch"], s["length"], width), layer * s["layers"], forward)


def convnet(s: dict[str, int]) -> Model:
    channels = [1, s["channels"], 2 * s["channels"], 4 * s["channels"]]
    filters = [((after, before, 3, 3), 0.0, 1 / math.sqrt(9 * before)) for before, after in pairwise(channels)]
    head = dense(channels[-1] * (s["side"] // 8) ** 2, s["hidden"]) + dense(s["hidden"], 10)

    def forward(x: Tensor, weights: list[Tensor], drop: bool, _attend: Attend) -> Tensor:
        for w in weights[:3]:
            x = f.dropout(f.max_pool2d(f.relu(f.conv2d(x, w, padding=1)), 2), DROPOUT, drop)
        return f.linear(f.relu(f.linear(x.flatten(1), *weights[3:5])), *weights[5:])

    return Model((s["batch"], 1, s["side"], s["side"]), [*filters, *head], forward)
