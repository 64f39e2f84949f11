"""What the peers of every framework share."""

import fcntl
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache

DROPOUT = 0.1
LEARN_RATE = 1e-4
FLUSH_BYTES = 256 << 20
WARMUPS = 3


class Lock:
    """A lock between processes, whose uses may nest."""

    def __init__(self, path: str) -> None:
        self.file, self.modes = open(path, "w"), [fcntl.LOCK_UN]  # noqa: SIM115 - it lasts as long as the process

    @contextmanager
    def held(self, mode: int) -> Iterator[None]:
        self.modes.append(fcntl.LOCK_EX if self.modes[-1] == fcntl.LOCK_EX else mode)
        try:
            fcntl.flock(self.file, self.modes[-1])
            yield
        finally:
            self.modes.pop()
            fcntl.flock(self.file, self.modes[-1])


lock_at = cache(Lock)


@dataclass(frozen=True)
class Job:
    """One peer on one case. The Go program defines the cases, and sends their sizes."""

    case: str
    mode: str  # "forward" or "train"
    peer: str
    family: str
    size: dict[str, int]
    device: str  # "cuda" or "cpu"
    precision: str  # "bf16", "fp8", "tf32" or "native"
    threads: int
    budget_s: float  # for a round of timing
    lock: str  # the file that stands for the card
    folder: str  # for what the peers of this case and mode compile and choose

    @property
    def train(self) -> bool:
        return self.mode == "train"

    def runs(self, seconds: float) -> int:
        """The number of timed runs, by the same rule as for fusegraph."""
        return min(max(int(self.budget_s / (seconds + 1e-4)), 5), 200)

    def alone(self) -> AbstractContextManager[None]:
        """Keeps other jobs off the card: a tuner that shares it picks poor kernels."""
        return lock_at(self.lock).held(fcntl.LOCK_EX)

    def beside_others(self) -> AbstractContextManager[None]:
        """Is for work on the card that is not timed. No job tunes meanwhile."""
        return lock_at(self.lock).held(fcntl.LOCK_SH)


@dataclass
class Findings:
    """Fields of the Go program's measurement."""

    first_s: float  # from the first call to its result
    error: float = 0  # relative to float64
    peak_bytes: int = 0
    reserved_bytes: int = 0
    attention: str = ""
    results: list[float] = field(default_factory=list)
    shortfalls: list[dict[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Prepared:
    """A peer that has compiled."""

    findings: Findings
    time: Callable[[], float]  # the seconds of a run, from one round


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_time(job: Job, times: Callable[[int], list[float]]) -> float:
    """times(n) runs n times, and gives the seconds of each."""
    return statistics.median(times(job.runs(min(times(WARMUPS)))))
