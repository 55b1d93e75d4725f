"""Draws the README's chart from the first table of measurements.md. `make docs` runs it."""

import re
from html import escape
from pathlib import Path

CHART = Path(__file__).parent / "images/speed.svg"
WIDTH, TOP, ROW = 820, 84, 28
LEFT, UNIT = 400, 130  # Where the bars start, and the length of a ratio of 1.
INK, GREY, BLUE = "#1c1e24", "#5b6270", "#1f6fb2"


def ratios() -> list[tuple[str, float]]:
    """Each row's work, and its ratio on the Metal code path."""
    page = Path(__file__).with_name("measurements.md").read_text()
    _, _, *rows = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    cells = [re.sub(r"\[(.*?)]\(.*?\)", r"\1", row).split(" | ") for row in rows]
    return [(work.removeprefix("| "), float(ratio)) for work, ratio, *_ in cells]


def text(x: float, y: float, words: str, fill: str = INK, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{fill}" {more}>{escape(words)}</text>'


def chart() -> str:
    rows = ratios()
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 36}" rx="8" fill="#fbfbfa"/>',
        text(20, 32, "Tokens per second, as a multiple of mlx-lm's", more='font-size="17" font-weight="bold"'),
        text(20, 54, "The Metal code path, run on two Linux CPU cores. Not measured on Apple hardware.", GREY),
    ]
    for number, (work, ratio) in enumerate(rows):
        y = TOP + ROW * number
        parts += [
            text(LEFT - 10, y + 14, work, more='text-anchor="end"'),
            f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="19" fill="{BLUE}"/>',
            text(LEFT + max(ratio, 1) * UNIT + 6, y + 14, f"{ratio:.2f}"),
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} {TOP - 8}V{bottom}" stroke="{INK}" stroke-dasharray="4 3"/>',
        text(LEFT + UNIT, bottom + 18, "mlx-lm", GREY, 'text-anchor="middle"'),
    ]
    frame = f'viewBox="0 0 {WIDTH} {bottom + 36}" width="{WIDTH}" font-family="Helvetica, Arial, sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-size="13">', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart())
