"""Draws the error of the needle-in-a-haystack test against its length as SVG, from the test's log.

Usage: python3 bench/needle.py needle.log > docs/img/needle.svg
"""

import math
import re
import sys
from pathlib import Path

from chart import text

SERIES = {
    "unpromoted": ("FP8, no promotion", "#c0392b"),
    "promoted": ("FP8", "#2563a8"),
    "bf16": ("bf16", "#555"),
}
LEFT, TOP, WIDTH, HEIGHT, RIGHT, DECADES = 52, 40, 440, 240, 190, 3


def errors(log: str) -> dict[int, dict[str, float]]:
    return {
        int(keys): {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", rest)}
        for keys, rest in re.findall(r"needle keys=(\d+)(.*)", log)
    }


def draw(rows: dict[int, dict[str, float]]) -> str:
    def across(keys: int) -> float:
        return LEFT + 16 + (WIDTH - 32) * math.log(keys / min(rows)) / math.log(max(rows) / min(rows))

    def level(error: float) -> float:
        return TOP - HEIGHT * math.log10(error) / DECADES

    parts = [text(LEFT, 22, "Relative error in retrieving a needle, against float64", "start", 15)]
    for decade in range(DECADES + 1):
        y = level(10.0**-decade)
        parts.append(f'<path d="M{LEFT} {y:.0f}h{WIDTH}" stroke="#ddd"/>')
        parts.append(text(LEFT - 6, y + 4, f"{100 / 10**decade:g}%", "end"))
    parts += [text(across(keys), TOP + HEIGHT + 17, f"{keys:,}") for keys in rows]
    parts.append(text(LEFT + WIDTH / 2, TOP + HEIGHT + 36, "keys"))
    for name, (label, colour) in SERIES.items():
        points = [(across(keys), level(row[name])) for keys, row in rows.items()]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points]
        parts.append(text(LEFT + WIDTH + 4, points[-1][1] + 4, f"{label}: {100 * rows[max(rows)][name]:.2g}%", "start"))
    box = f"0 0 {LEFT + WIDTH + RIGHT} {TOP + HEIGHT + 46}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>"])


if __name__ == "__main__":
    measured = errors(Path(sys.argv[1]).read_text())
    if len(measured) < 2:
        sys.exit(f"{sys.argv[1]} has no results: run TestNeedleInAHaystackOnGPU with -v on a Hopper GPU")
    print(draw(measured))
