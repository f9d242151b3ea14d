"""A few lines for each part, so that a whole run fits a screen. The JSON has the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

from tools.gpu_check.isolation import NOT_RUN

Results = Sequence[dict[str, Any]]
_LISTED_FAULTS, _WIDTH = 3, 130


def lines(part: str, results: Results, seconds: float) -> Iterator[str]:
    left = [result["case"] for result in results if result["fault"] == NOT_RUN]
    failed = [result for result in results if result["fault"] not in ("", NOT_RUN)]
    passed = len(results) - len(left) - len(failed)
    yield f"== {part}: {passed} of {len(results)} cases passed in {seconds:.0f} s"
    yield from {"compare": _errors, "time": _targets, "models": _models}.get(part, lambda _: ())(results)
    for result in failed[:_LISTED_FAULTS]:
        yield f"FAILED {result['case']}: {result['fault']}".partition("\n")[0][:_WIDTH]
    if more := failed[_LISTED_FAULTS:]:
        yield f"and {len(more)} more, of {', '.join(dict.fromkeys(r['case'].split(',')[0] for r in more))}"[
            :_WIDTH
        ]
    if left:
        yield f"{len(left)} not run in time, from `{left[0]}` on: see --case and --seconds"


def _errors(results: Results) -> Iterator[str]:
    if measured := [result for result in results if result.get("error") is not None]:
        worst = max(measured, key=lambda result: result["error"])
        yield f"The worst error is {worst['error']:.2f} of its tolerance: {worst['case']}"[:_WIDTH]


def _targets(results: Results) -> Iterator[str]:
    timed = [result for result in results if result.get("target")]
    if timed:
        yield f"{'peer time / ours':<24}{'target':>6}{'met':>9}{'best':>6}{'worst':>6}"
    for target in dict.fromkeys(result["target"] for result in timed):
        own = sorted(
            (result for result in timed if result["target"] == target), key=lambda result: result["ratio"]
        )
        met = f"{sum(result['ratio'] >= result['bar'] for result in own)} of {len(own)}"
        best, worst = own[-1], own[0]
        ratios = f"{best['ratio']:>6.2f}{worst['ratio']:>6.2f}"
        yield f"{target:<24}{best['bar']:>6.2f}{met:>9}{ratios}  {worst['case']}"


def _models(results: Results) -> Iterator[str]:
    timed = [result for result in results if "decoding" in result]
    if timed:
        sizes = "".join(f"tokens/s at {rate['requests']}".rjust(22) for rate in timed[0]["decoding"])
        yield f"{'ours (of limit) torch':<26}{'error':>6}{'first token':>12}{sizes}"
    for result in timed:
        rates = "".join(
            f"{rate['ours']:>9.0f} ({rate['ours'] / rate['limit']:>3.0%}) "
            f"{round(rate['torch'] or 0) or '-':>6}"
            for rate in result["decoding"]
        )
        yield f"{result['case']:<26}{result['mean_error']:>6.3f}{result['first_token'] * 1e3:>9.0f} ms{rates}"
