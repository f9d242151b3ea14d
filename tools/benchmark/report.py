"""Formats the results as text."""

from typing import Any

_HEADINGS = {
    "prompt_tokens": "prompt",
    "load_s": "ready s",
    "total_s": "reply s",
    "ttft_s": "first token s",
    "decode_tok_s": "decode tok/s",
    "batch_tok_s": "batch tok/s",
    "peak_rss_mb": "peak MiB",
    "decode_gb_s": "GB/s",
    "ttft_gflops": "GFLOPS",
}
_MAX_PROMPT_RATIO = 1.1  # of the longest prompt to the shortest, since templates may differ by a few tokens


def report(results: list[dict[str, Any]]) -> str:
    measured = {_name(result): result for result in results if "error" not in result}
    sections = [_table(measured)] if measured else []
    for name, result in measured.items():
        if "mb_per_token" in result:
            sections.append(_describe_costs(result))
        if result["scaling"]:
            rows = {f"{row['axis']} {row['value']}": row for row in result["scaling"]}
            sections.append(_table(rows, name))

    lengths = [result["prompt_tokens"] for result in measured.values()]
    if lengths and max(lengths) > _MAX_PROMPT_RATIO * min(lengths):
        sections.append("The prompts differ in length: check that the engines cut the image alike.")
    for result in results:
        if "error" in result:
            sections.append(f"{_name(result)} failed:\n{result['error']}")
    return "\n\n".join(sections)


def _name(result: dict[str, Any]) -> str:
    return f"{result['engine']} {result['dtype']}"


def _describe_costs(result: dict[str, Any]) -> str:
    text = (
        f"A decoded token reads {result['mb_per_token']:.1f} MB. The first token takes "
        f"{result['tower_gflop']:.1f} GFLOP in the tower and {result['decoder_gflop']:.1f} in the decoder."
    )
    if "ceiling_gb_s" in result:
        gb_s = result["ceiling_gb_s"]
        gflops = result["ceiling_gflops"]
        text += (
            f"\nDecoding reaches {result['decode_gb_s'] / gb_s:.0%} of this machine's {gb_s:.1f} GB/s, "
            f"and the first token {result['ttft_gflops'] / gflops:.0%} of its {gflops:.0f} GFLOPS."
        )
    return text


def _table(rows: dict[str, dict[str, Any]], title: str = "") -> str:
    keys = [key for key in _HEADINGS if any(key in row for row in rows.values())]
    lines = [[title, *(_HEADINGS[key] for key in keys)]]
    lines += [[name, *(_number(row.get(key)) for key in keys)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = []
    for name, *cells in lines:
        numbers = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        aligned.append("  ".join([name.ljust(widths[0]), *numbers]))
    return "\n".join(aligned)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
