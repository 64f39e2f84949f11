"""The models of real_vision.go in PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as f
from torch.nn.utils.fusion import fuse_conv_bn_weights

from peer_compile import compiled, on_card, storage_type, synchronize
from peer_job import Findings, Job
from peer_operands import Operands, dropout_keeps
from peer_step import CHECKED_STEPS, Model, Step, autocast, note_losses, note_samples, training_step

EPSILON = 1e-5
EXPANSION = 4
BRANCH_GAIN = 0.25

Layer = Callable[[Tensor], Tensor]
Drop = Callable[[Tensor, float, int], Tensor]  # from the operand, the rate and the dropout's ordinal


def new_filter(n: Operands, before: int, channels: int, side: int) -> Tensor:
    return n.random(0, math.sqrt(2 / (before * side * side)), channels, before, side, side)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def search_cudnn(job: Job, forward: Step, weights: list[Tensor]) -> None:
    """cuDNN times its algorithms at a convolution's first call, so an eager pass makes those calls with the card to itself."""
    torch.backends.cudnn.benchmark = True
    with on_card(job), job.alone():
        with autocast(job):
            y = forward()
        if job.train:
            torch.autograd.grad(y, weights)
        del y
        synchronize()


def normalized_convolution(job: Job, n: Operands, before: int, channels: int, side: int, stride: int, gain: float = 1) -> Layer:
    """For inference the normalization is folded into the filter."""
    w = channels_last(new_filter(n, before, channels, side))
    scale, bias, mean, variance = (n.random(*spread, channels) for spread in ((gain, gain / 10), (0, 0.1), (0, 0.1), (1, 0.1)))
    if job.train:
        n.learned += [w, scale, bias]
        return lambda x: f.batch_norm(f.conv2d(x, w, None, stride, side // 2), mean, variance, scale, bias, True, eps=EPSILON)
    folded = [x.detach().to(storage_type(job)) for x in fuse_conv_bn_weights(w, None, mean, variance, EPSILON, scale, bias)]
    return lambda x: f.conv2d(x, folded[0], folded[1], stride, side // 2)


@dataclass(frozen=True)
class Bottleneck:
    narrow: Layer
    spatial: Layer
    widen: Layer
    shortcut: Layer | None

    def __call__(self, x: Tensor) -> Tensor:
        h = self.widen(f.relu(self.spatial(f.relu(self.narrow(x)))))
        return f.relu(h + (x if self.shortcut is None else self.shortcut(x)))


def bottleneck(job: Job, n: Operands, before: int, channels: int, stride: int) -> Bottleneck:
    after = EXPANSION * channels
    return Bottleneck(
        normalized_convolution(job, n, before, channels, 1, 1),
        normalized_convolution(job, n, channels, channels, 3, stride),
        normalized_convolution(job, n, channels, after, 1, 1, BRANCH_GAIN),
        normalized_convolution(job, n, before, after, 1, stride) if before != after or stride > 1 else None,
    )


def resnet(job: Job) -> Model:
    s, n = job.size, Operands(job.device, torch.float32)
    with on_card(job):
        images = channels_last(n.random(0, 1, s["batch"], 3, s["side"], s["side"])).to(storage_type(job))
        before = s["channels"]
        stem, blocks = normalized_convolution(job, n, 3, before, 7, 2), []
        for stage in range(4):
            for block in range(s[f"blocks{stage + 1}"]):
                channels = s["channels"] << stage
                blocks.append(bottleneck(job, n, before, channels, 2 if stage > 0 and block == 0 else 1))
                before = EXPANSION * channels
        head = [x if job.train else x.to(storage_type(job)) for x in n.dense(before, s["classes"])]
        labels, weights = n.tokens(1, s["batch"], s["classes"]), [w.requires_grad_() for w in n.learned if job.train]

    def forward() -> Tensor:
        x = f.max_pool2d(f.relu(stem(images)), 3, 2, 1)
        for block in blocks:
            x = block(x)
        logits = f.linear(x.mean((2, 3)), *head)
        return f.cross_entropy(logits, labels) if job.train else logits

    search_cudnn(job, forward, weights)
    function = compiled(job, forward)
    return Model(training_step(job, function, weights), note_losses) if job.train else Model(function, note_samples)


def mnist(job: Job) -> Model:
    """It is not channels-last, which PyTorch gives cuDNN only for types below float64."""
    s, n = job.size, Operands(job.device, torch.float64)
    channels = [1] + [s["channels"] << layer for layer in range(3)]
    with on_card(job):
        images = n.random(0, 1, s["batch"], 1, s["side"], s["side"])
        weights = [new_filter(n, channels[layer], channels[layer + 1], 3) for layer in range(3)]
        weights += [n.weights(channels[3] * (s["side"] // 8) ** 2, s["hidden"]), n.weights(s["hidden"], s["classes"])]
        labels, first_weights = n.tokens(1, s["batch"], s["classes"]), [w.clone() for w in weights]

    def loss(weights: list[Tensor], drop: Drop) -> Tensor:
        x = images
        for layer, w in enumerate(weights[:3]):
            x = drop(f.max_pool2d(f.relu(f.conv2d(x, w, padding=1)), 2), 0.2, layer)
        x = drop(f.relu(f.linear(x.flatten(1), weights[3])), 0.55, 3)
        return f.cross_entropy(f.linear(x, weights[4]), labels) / s["classes"]  # a mean over the one-hot matrix

    def with_own_masks() -> Tensor:
        return loss(weights, lambda x, rate, _: f.dropout(x, rate))

    def check(findings: Findings, _earlier: list[Tensor], _replay: Step) -> None:
        """The timed steps draw PyTorch's masks, so the same model runs eagerly from the first weights with fusegraph's."""
        runs = iter(range(CHECKED_STEPS))

        def with_same_masks() -> Tensor:
            run = next(runs)
            return loss(first_weights, lambda x, rate, ordinal: x * dropout_keeps(x, rate, run, ordinal) / (1 - rate))

        note_losses(findings, [], training_step(job, with_same_masks, first_weights))

    step = training_step(job, compiled(job, with_own_masks), weights)
    search_cudnn(job, with_own_masks, weights)
    return Model(step, check)
