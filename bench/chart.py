"""Draws each real model's speed-up over its fastest peer as SVG, from the benchmark's JSON lines.

Usage: python3 bench/chart.py results.jsonl 'an H200' > docs/img/speedup.svg
"""

import json
import math
import statistics
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

WIN, LOSS = "#2563a8", "#c2492f"
LEFT, TOP, WIDTH, RIGHT, ROW, BAR = 250, 62, 380, 170, 30, 20


@dataclass(frozen=True)
class Result:
    title: str
    ours: list[float]  # the microseconds of a step, by round
    peers: list[float]

    @property
    def speedup(self) -> float:
        return statistics.median(peer / own for own, peer in zip(self.ours, self.peers, strict=True))


def results(lines: list[str]) -> list[Result]:
    rows = [row for row in (json.loads(line) for line in lines if line.startswith("{")) if row.get("us")]
    found = []
    for own in (row for row in rows if row.get("title")):
        peers = [row for row in rows if row["case"] == own["case"] and not row.get("title")]
        if peers:
            found.append(Result(own["title"], own["rounds_us"], min(peers, key=lambda row: row["us"])["rounds_us"]))
    return found


def text(x: float, y: float, words: str, anchor: str = "middle", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def milliseconds(rounds: list[float]) -> str:
    return f"{statistics.median(rounds) / 1e3:#.3g}".rstrip(".")


def draw(found: list[Result], card: str) -> str:
    most = math.ceil(2 * max(1, *(r.speedup for r in found)) + 0.4) / 2
    bottom, right = TOP + ROW * len(found), LEFT + WIDTH + RIGHT

    def reach(ratio: float) -> float:
        return LEFT + WIDTH * ratio / most

    parts = [
        text(12, 22, f"Speed-up over the fastest torch.compile, on {card}", "start", 15),
        text(12, 41, "By the wall clock, with resident weights, in BF16 unless stated", "start"),
        text(right - 12, TOP - 4, "ms a step, ours / PyTorch", "end"),
    ]
    for half in range(int(2 * most) + 1):
        parts.append(f'<path d="M{reach(half / 2):.0f} {TOP}V{bottom}" stroke="#ddd"/>')
        parts.append(text(reach(half / 2), bottom + 16, f"{half / 2:g}\N{MULTIPLICATION SIGN}"))
    for i, r in enumerate(found):
        middle, end, colour = TOP + ROW * (i + 0.5), reach(r.speedup), WIN if r.speedup >= 1 else LOSS
        parts.append(f'<rect x="{LEFT}" y="{middle - BAR / 2:.0f}" width="{end - LEFT:.0f}" height="{BAR}" fill="{colour}"/>')
        parts.append(text(LEFT - 8, middle + 4, r.title, "end"))
        parts.append(text(max(end, reach(1)) + 5, middle + 4, f"{r.speedup:.2f}", "start"))
        parts.append(text(right - 12, middle + 4, f"{milliseconds(r.ours)} / {milliseconds(r.peers)}", "end"))
    parts.append(f'<path d="M{reach(1):.0f} {TOP}V{bottom}" stroke="#222"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {right} {bottom + 28}" font-family="sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    compared = results(Path(sys.argv[1]).read_text().splitlines())
    if not compared:
        sys.exit(f"{sys.argv[1]} has no real model with a peer's time")
    print(draw(compared, sys.argv[2]))
