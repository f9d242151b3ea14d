"""Sums up each part in a few lines, so that a whole run fits a screen. The JSON has the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

from tools.gpu_check.isolation import NOT_RUN

Results = Sequence[dict[str, Any]]
_MAX_LISTED_FAULTS = 3
_MAX_WIDTH = 130  # characters


def lines(part: str, results: Results, seconds: float) -> Iterator[str]:
    """Yields the summary of one part."""
    not_run = [result["case"] for result in results if result["fault"] == NOT_RUN]
    failed = [result for result in results if result["fault"] not in ("", NOT_RUN)]
    passed = len(results) - len(not_run) - len(failed)
    yield f"== {part}: {passed} of {len(results)} cases passed in {seconds:.0f} s"
    if part == "compare":
        yield from _worst_error(results)
    elif part == "time":
        yield from _targets(results)
    elif part == "models":
        yield from _models(results)
    yield from _failures(failed)
    if not_run:
        yield f"{len(not_run)} not run in time, from `{not_run[0]}` on: see --case and --seconds"


def _failures(failed: Results) -> Iterator[str]:
    """Yields the first few faults, and then the ops or models of the others."""
    for result in failed[:_MAX_LISTED_FAULTS]:
        first_line = f"FAILED {result['case']}: {result['fault']}".partition("\n")[0]
        yield first_line[:_MAX_WIDTH]
    others = failed[_MAX_LISTED_FAULTS:]
    if others:
        subjects = dict.fromkeys(result["case"].split(",")[0] for result in others)
        yield f"and {len(others)} more, of {', '.join(subjects)}"[:_MAX_WIDTH]


def _worst_error(results: Results) -> Iterator[str]:
    measured = [result for result in results if result.get("error") is not None]
    if measured:
        worst = max(measured, key=lambda result: result["error"])
        yield f"The worst error is {worst['error']:.2f} of its tolerance: {worst['case']}"[:_MAX_WIDTH]


def _targets(results: Results) -> Iterator[str]:
    """Yields a table with a row for each speed target, which ends in the target's worst case."""
    by_target: dict[str, list[dict[str, Any]]] = {}
    for result in results:
        if result.get("target"):
            by_target.setdefault(result["target"], []).append(result)
    if by_target:
        yield f"{'peer time / ours':<24}{'target':>6}{'met':>9}{'best':>6}{'worst':>6}"
    for target, timed in by_target.items():
        timed.sort(key=lambda result: result["ratio"])
        worst, best = timed[0], timed[-1]
        met = sum(result["ratio"] >= result["bar"] for result in timed)
        tally = f"{met} of {len(timed)}"
        ratios = f"{best['ratio']:>6.2f}{worst['ratio']:>6.2f}"
        yield f"{target:<24}{best['bar']:>6.2f}{tally:>9}{ratios}  {worst['case']}"


def _models(results: Results) -> Iterator[str]:
    """Yields a table with a row for each model that was timed."""
    timed = [result for result in results if "decoding" in result]
    if timed:
        sizes = "".join(f"tokens/s at {rate['requests']}".rjust(22) for rate in timed[0]["decoding"])
        yield f"{'ours (of limit) torch':<26}{'error':>6}{'first token':>12}{sizes}"
    for result in timed:
        milliseconds = result["first_token"] * 1e3
        rates = "".join(_rate_cell(rate) for rate in result["decoding"])
        yield f"{result['case']:<26}{result['mean_error']:>6.3f}{milliseconds:>9.0f} ms{rates}"


def _rate_cell(rate: dict[str, Any]) -> str:
    share_of_limit = rate["ours"] / rate["limit"]
    torch_rate = round(rate["torch"] or 0)
    torch_text = str(torch_rate) if torch_rate else "-"
    return f"{rate['ours']:>9.0f} ({share_of_limit:>3.0%}) {torch_text:>6}"
