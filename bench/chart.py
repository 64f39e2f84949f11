"""Draws each case's speed-up over its fastest peer as SVG, from the benchmark's JSON lines.

Usage: python3 bench/chart.py results.jsonl > docs/img/speedup.svg
"""

import json
import math
import sys
from html import escape
from pathlib import Path

COLOURS = {"forward": "#2563a8", "train": "#e08a1e"}
LEGEND = {"forward": "forward", "train": "forward and backward, or a training step"}
LEFT, TOP, HEIGHT, GROUP, BAR = 44, 56, 220, 62, 26


def speedups(lines: list[str]) -> dict[str, dict[str, float]]:
    times: dict[tuple[str, str], dict[str, float]] = {}
    for row in (json.loads(line) for line in lines if line.startswith("{")):
        if row.get("us") and not row.get("failure"):
            times.setdefault((row["case"], row["mode"]), {})[row["by"]] = row["us"]
    found: dict[str, dict[str, float]] = {}
    for (case, mode), by in times.items():
        ours = by.pop("fusegraph", None)
        if ours and by:
            found.setdefault(case, {})[mode] = min(by.values()) / ours
    return found


def text(x: float, y: float, words: str, anchor: str = "middle", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def draw(cases: dict[str, dict[str, float]]) -> str:
    most = math.ceil(2 * max(ratio for modes in cases.values() for ratio in modes.values()) + 0.2) / 2
    width = LEFT + GROUP * len(cases) + 12

    def level(ratio: float) -> float:
        return TOP + HEIGHT * (1 - ratio / most)

    parts = [text(LEFT, 20, "Speed-up over the fastest peer", "start", 15)]
    for i, (mode, colour) in enumerate(COLOURS.items()):
        parts.append(f'<rect x="{LEFT + 90 * i}" y="30" width="11" height="11" fill="{colour}"/>')
        parts.append(text(LEFT + 90 * i + 16, 40, LEGEND[mode], "start"))
    for half in range(int(2 * most) + 1):
        y = level(half / 2)
        parts.append(f'<path d="M{LEFT} {y:.0f}H{width - 12}" stroke="{"#222" if half == 2 else "#ddd"}"/>')
        parts.append(text(LEFT - 6, y + 4, f"{half / 2:g}\N{MULTIPLICATION SIGN}", "end"))
    for i, (case, modes) in enumerate(cases.items()):
        middle = LEFT + GROUP * (i + 0.5)
        parts.append(text(middle, TOP + HEIGHT + 17, case))
        for j, (mode, ratio) in enumerate(modes.items()):
            x, y = middle + BAR * (j - len(modes) / 2), level(ratio)
            parts.append(f'<rect x="{x:.0f}" y="{y:.0f}" width="{BAR - 1}" height="{level(0) - y:.0f}" fill="{COLOURS[mode]}"/>')
            parts.append(text(x + BAR / 2, y - 4, f"{ratio:.2f}", size=10))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {TOP + HEIGHT + 28}" font-family="sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(draw(speedups(Path(sys.argv[1]).read_text().splitlines())))
