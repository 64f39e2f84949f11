"""What the real models share: a step, and the check of its first results."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from peer_job import LEARN_RATE, Findings, Job

CHECKED_STEPS = 4
SAMPLES = 256

Pair = tuple[Tensor, Tensor]
Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Model:
    step: Step
    # check runs the first steps through replay, and notes their results. It gets those of the steps that have run.
    check: Callable[[Findings, list[Tensor], Step], None]
    attention: str = ""
    waits: bool = False  # the host needs each step's result before the next


def autocast(job: Job) -> torch.autocast:
    return torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16", cache_enabled=False)


def training_step(job: Job, loss: Step, weights: list[Tensor]) -> Step:
    adam = torch.optim.Adam([w.requires_grad_() for w in weights], LEARN_RATE, fused=True, capturable=job.device == "cuda")

    def step() -> Tensor:
        adam.zero_grad()
        with autocast(job):
            cost = loss()
        torch.autograd.backward(cost)
        adam.step()
        return cost.detach()

    return step


def note_losses(findings: Findings, earlier: list[Tensor], replay: Step) -> None:
    findings.results = [float(x) for x in earlier] + [float(replay()) for _ in range(CHECKED_STEPS - len(earlier))]


def note_samples(findings: Findings, _earlier: list[Tensor], replay: Step) -> None:
    y = replay().flatten()
    count = min(len(y), SAMPLES)
    findings.results = y[torch.arange(count) * (len(y) - 1) // (count - 1)].tolist()
