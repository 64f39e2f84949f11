"""The inputs of net.go and the dropout masks of fusegraph, bit for bit. An input has a seed that follows from how many came before it."""

import math

import torch
from torch import Tensor

CHUNK = 1 << 24
MULTIPLIERS = (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93)


def bell(x: Tensor) -> Tensor:
    """Int64 wraps as Go's uint64 does, and masks make its shifts logical."""
    for odd in MULTIPLIERS:
        x = x * (odd - (1 << 64))
        x ^= (x >> 32) & 0xFFFFFFFF
    total = (x & 0xFFFF) + ((x >> 16) & 0xFFFF) + ((x >> 32) & 0xFFFF) + ((x >> 48) & 0xFFFF)
    return (total.double() - 2 * 0xFFFF) * (math.sqrt(3) / 0x10000)


def dropout_keeps(x: Tensor, rate: float, run: int, ordinal: int) -> Tensor:
    """The mask that internal/base/philox draws under the seed 0."""
    block = torch.arange((x.numel() + 7) // 8, device=x.device)
    words = [torch.full_like(block, run), torch.full_like(block, ordinal), block, torch.zeros_like(block)]
    for i in range(10):
        a, b = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [w & 0xFFFFFFFF for w in ((b >> 32) ^ words[1] ^ (i * 0x9E3779B9), b, (a >> 32) ^ words[3] ^ (i * 0xBB67AE85), a)]
    draws = torch.stack([(w >> shift) & 0xFFFF for w in words for shift in (0, 16)], 1)
    return draws.flatten()[: x.numel()].view(x.shape) >= round(rate * 0x10000)


class Operands:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.count = device, dtype, 0
        self.learned: list[Tensor] = []

    def tokens(self, first: int, count: int, limit: int) -> Tensor:
        return (bell(torch.arange(first, first + count, device=self.device)).abs() * 1e6).long() % limit

    def ints(self, values: Tensor) -> Tensor:
        self.count += 1
        return values.to(self.device)

    def random(self, mean: float, deviation: float, *shape: int) -> Tensor:
        self.count += 1
        x = torch.empty(math.prod(shape), device=self.device, dtype=self.dtype)
        for i, part in enumerate(x.split(CHUNK)):
            seeds = torch.arange(len(part), device=self.device) + ((self.count << 40) + i * CHUNK)
            part.copy_((mean + deviation * bell(seeds)).float().bfloat16())
        return x.view(shape).clone()

    def learn(self, x: Tensor) -> Tensor:
        self.learned.append(x)
        return x

    def weights(self, inputs: int, outputs: int) -> Tensor:
        """Has a row for each output, as nn.Linear does."""
        return self.learn(self.random(0, 1 / math.sqrt(inputs), inputs, outputs).t().contiguous())

    def gain(self, width: int) -> Tensor:
        return self.learn(self.random(1, 0.1, width))

    def bias(self, width: int) -> Tensor:
        return self.learn(self.random(0, 0.1, width))

    def dense(self, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        return self.weights(inputs, outputs), self.bias(outputs)

    def norm(self, width: int) -> tuple[Tensor, Tensor]:
        return self.gain(width), self.bias(width)

    def embedding(self, rows: int, width: int) -> Tensor:
        return self.learn(self.random(0, 0.02, rows, width))
