"""Results as text."""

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


def report(results: list[dict[str, Any]]) -> str:
    measured = {f"{one['engine']} {one['dtype']}": one for one in results if "error" not in one}
    sections = [_table(measured)] if measured else []
    for name, one in measured.items():
        if "mb_per_token" in one:
            sections.append(
                f"A decoded token reads {one['mb_per_token']:.1f} MB. The first token takes "
                f"{one['tower_gflop']:.1f} GFLOP in the tower and {one['decoder_gflop']:.1f} in the decoder."
            )
            if "ceiling_gb_s" in one:
                read, compute = one["ceiling_gb_s"], one["ceiling_gflops"]
                sections[-1] += (
                    f"\nDecoding reaches {one['decode_gb_s'] / read:.0%} of this machine's {read:.1f} GB/s, "
                    f"and the first token {one['ttft_gflops'] / compute:.0%} of its {compute:.0f} GFLOPS."
                )
        if one["scaling"]:
            sections.append(_table({f"{row['axis']} {row['value']}": row for row in one["scaling"]}, name))
    lengths = [one["prompt_tokens"] for one in measured.values()]
    if lengths and max(lengths) > 1.1 * min(lengths):  # templates may differ by a few tokens
        sections.append("The prompts differ in length: check that the engines cut the image alike.")
    sections += [
        f"{one['engine']} {one['dtype']} failed:\n{one['error']}" for one in results if "error" in one
    ]
    return "\n\n".join(sections)


def _table(rows: dict[str, dict[str, Any]], title: str = "") -> str:
    keys = [key for key in _HEADINGS if any(key in row for row in rows.values())]
    lines = [[title, *(_HEADINGS[key] for key in keys)]]
    lines += [[name, *(_number(row.get(key)) for key in keys)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in lines
    )


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
