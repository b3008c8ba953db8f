"""Draws docs/benchmarks.svg from the first table of docs/benchmarks.md."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([\d.,]+) \| ([\d.,]+) \| ([\d.,]+) \|", re.MULTILINE)
SERIES = {"plain pip, CUDA forced": "#9aa4af", "imprint-setup, tuned": "#1a7f5a"}
WIDTH, TOP, LINE, BAR = 760, 62, 36, 13
SAME_SPEED, TEN_TIMES = 410, 170  # where a speed-up of 1 lies, and how far from it one of 10 does


def speed_ups(page: str) -> dict[str, list[float]]:
    """By program, over the CPU, for each of the series."""
    table = page.partition("\n|")[2].partition("\n\n")[0]
    found = {}
    for program, *cells in ROW.findall(table):
        on_cpu, *others = (float(cell.replace(",", "")) for cell in cells)
        found[program] = [on_cpu / ms for ms in others]
    return found


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def bar(speed_up: float, y: float, colour: str) -> list[str]:
    """A loss points to the left."""
    end = SAME_SPEED + TEN_TIMES * math.log10(speed_up)
    label = text(max(end, SAME_SPEED) + 6, y + BAR - 2, f"{speed_up:.2g}x")
    return [box(min(end, SAME_SPEED), y, abs(end - SAME_SPEED), BAR, colour), label]


def chart(page: str) -> str:
    programs = speed_ups(page)
    height = TOP + LINE * len(programs) + 6
    parts = [box(0, 0, WIDTH, height, "white"), text(12, 22, "Speed as a multiple of the CPU's (logarithmic)")]
    for place, (name, colour) in enumerate(SERIES.items()):
        parts += [box(12 + 200 * place, 33, BAR, BAR, colour), text(31 + 200 * place, 44, name)]
    for line, (program, figures) in enumerate(programs.items()):
        y = TOP + LINE * line
        parts.append(text(12, y + BAR + 5, program))
        for place, (speed_up, colour) in enumerate(zip(figures, SERIES.values(), strict=True)):
            parts += bar(speed_up, y + (BAR + 1) * place, colour)
    parts.append(box(SAME_SPEED, TOP - 6, 1, height - TOP, "black"))
    style = 'xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg {style} width="{WIDTH}" height="{height}">', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "benchmarks.svg").write_text(chart((DOCS / "benchmarks.md").read_text("utf-8")), "utf-8")
