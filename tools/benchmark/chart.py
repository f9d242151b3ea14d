"""Draws our ratio to the best peer for each figure. Each file of results is compared within itself."""

import argparse
import json
import math
from dataclasses import dataclass
from html import escape
from operator import itemgetter
from pathlib import Path
from typing import Any

from tools.benchmark.job import OURS

# Each key of a result has its label, its unit, and whether more is better.
_FIGURES = {
    "total_s": ("Whole reply", "s", False),
    "ttft_s": ("First token", "s", False),
    "decode_tok_s": ("Decode", "tok/s", True),
    "batch_tok_s": ("Requests at once", "tok/s", True),
    "peak_rss_mb": ("Peak memory", "MiB", False),
    "load_s": ("Start to ready", "s", False),
}
# The chart's sizes are in pixels.
_WIDTH = 820
_ROW_HEIGHT = 24
_BARS_LEFT = 200
_BARS_RIGHT = 470
_BETTER_COLOUR = "#2a78c6"
_WORSE_COLOUR = "#d9661f"


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: float  # above 1 where we are better
    detail: str


def bars(results: list[dict[str, Any]]) -> dict[str, list[Bar]]:
    """Returns a group of bars for each of our own results, by its title."""
    own_results = [result for result in results if result["engine"] == OURS]
    peer_results = [result for result in results if result["engine"] != OURS]
    groups: dict[str, list[Bar]] = {}
    for ours in own_results:
        settings = [ours.get(key, "auto") for key in ("model", "workload", "dtype")]
        title = ", ".join(setting for setting in settings if setting != "auto")
        for key in _FIGURES:
            peers = [result for result in peer_results if key in result]
            if key in ours and peers:
                groups.setdefault(title, []).append(_bar(key, ours, peers))
    return groups


def _bar(key: str, ours: dict[str, Any], peers: list[dict[str, Any]]) -> Bar:
    label, unit, more_is_better = _FIGURES[key]
    if more_is_better:
        best = max(peers, key=itemgetter(key))
        ratio = ours[key] / best[key]
    else:
        best = min(peers, key=itemgetter(key))
        ratio = best[key] / ours[key]
    values = f"{_three_digits(ours[key])} vs {_three_digits(best[key])}"
    return Bar(label, ratio, f"{values} {unit}, {best['engine']} {best['dtype']}")


def _three_digits(value: float) -> str:
    """Rounds to three significant digits, and writes 1230 rather than 1.23e+03."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:g}"


def draw(groups: list[tuple[str, list[Bar]]]) -> str:
    """Returns an SVG with a logarithmic scale. It brings its own background, so it reads on any page."""
    logs = [0.0, *(math.log(bar.ratio) for _, group in groups for bar in group)]
    log_range = max(max(logs) - min(logs), math.log(2))
    scale = (_BARS_RIGHT - _BARS_LEFT) / log_range
    parity_x = _BARS_LEFT - min(logs) * scale  # where a ratio of 1 lies
    y = 28
    shapes = [
        _text(16, y, f"{OURS} against the best peer: right of the line is better (log scale)", bold=True)
    ]
    for title, group in groups:
        y += _ROW_HEIGHT + 10
        shapes.append(_text(16, y, title, bold=True))
        top = y + 7
        for bar in group:
            y += _ROW_HEIGHT
            length = math.log(bar.ratio) * scale
            colour = _BETTER_COLOUR if bar.ratio >= 1 else _WORSE_COLOUR
            shapes += [
                _text(16, y, bar.label),
                f'<rect x="{parity_x + min(length, 0):.1f}" y="{y - 13}" width="{abs(length):.1f}" '
                f'height="16" fill="{colour}"/>',
                _text(_BARS_RIGHT + 12, y, f"{bar.ratio:.2f}x", bold=True),
                _text(_BARS_RIGHT + 70, y, bar.detail),
            ]
        shapes.append(f'<path d="M{parity_x:.1f} {top}V{y + 7}" stroke="#1f2328"/>')
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 20}" width="{_WIDTH}" '
            'role="img" font-family="sans-serif" font-size="13" fill="#1f2328">',
            "<title>Ratio to the best peer</title>",
            '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, text: str, *, bold: bool = False) -> str:
    weight = "bold" if bold else "normal"
    return f'<text x="{x}" y="{y}" font-weight="{weight}">{escape(text)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    groups: list[tuple[str, list[Bar]]] = []
    for path in args.results:
        try:
            found = bars(json.loads(path.read_text()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not a file of results: {error}")
        if not found:
            parser.error(f"{path} has no figure of both {OURS} and a peer")
        groups += found.items()
    args.output.write_text(draw(groups), encoding="utf-8")


if __name__ == "__main__":
    main()
