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

# key: label, unit, whether more is better
_FIGURES = {
    "total_s": ("Whole reply", "s", False),
    "ttft_s": ("First token", "s", False),
    "decode_tok_s": ("Decode", "tok/s", True),
    "batch_tok_s": ("Requests at once", "tok/s", True),
    "peak_rss_mb": ("Peak memory", "MiB", False),
    "load_s": ("Start to ready", "s", False),
}
_WIDTH, _ROW, _LEFT, _RIGHT = 820, 24, 200, 470


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: float  # above 1 where we are better
    detail: str


def bars(results: list[dict[str, Any]]) -> dict[str, list[Bar]]:
    """By title, for each of our own results."""
    groups: dict[str, list[Bar]] = {}
    for ours in (one for one in results if one["engine"] == OURS):
        title = ", ".join(
            ours[key] for key in ("model", "workload", "dtype") if ours.get(key, "auto") != "auto"
        )
        for key, (label, unit, more) in _FIGURES.items():
            peers = [one for one in results if one["engine"] != OURS and key in one]
            if key in ours and peers:
                best = sorted(peers, key=itemgetter(key), reverse=more)[0]
                values = " vs ".join(f"{float(f'{one[key]:.3g}'):g}" for one in (ours, best))
                ratio = ours[key] / best[key] if more else best[key] / ours[key]
                detail = f"{values} {unit}, {best['engine']} {best['dtype']}"
                groups.setdefault(title, []).append(Bar(label, ratio, detail))
    return groups


def draw(groups: list[tuple[str, list[Bar]]]) -> str:
    """The scale is logarithmic. The chart brings its own background, so it reads on any page."""
    logs = [0.0, *(math.log(bar.ratio) for _, group in groups for bar in group)]
    scale = (_RIGHT - _LEFT) / max(max(logs) - min(logs), math.log(2))
    level, y = _LEFT - min(logs) * scale, 28
    shapes = [
        _text(16, y, f"{OURS} against the best peer: right of the line is better (log scale)", bold=True)
    ]
    for title, group in groups:
        y += _ROW + 10
        shapes.append(_text(16, y, title, bold=True))
        top = y + 7
        for bar in group:
            y += _ROW
            length, colour = math.log(bar.ratio) * scale, "#2a78c6" if bar.ratio >= 1 else "#d9661f"
            shapes += [
                _text(16, y, bar.label),
                f'<rect x="{level + min(length, 0):.1f}" y="{y - 13}" width="{abs(length):.1f}" '
                f'height="16" fill="{colour}"/>',
                _text(_RIGHT + 12, y, f"{bar.ratio:.2f}x", bold=True),
                _text(_RIGHT + 70, y, bar.detail),
            ]
        shapes.append(f'<path d="M{level:.1f} {top}V{y + 7}" stroke="#1f2328"/>')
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
    return f'<text x="{x}" y="{y}" font-weight="{"bold" if bold else "normal"}">{escape(text)}</text>'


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
