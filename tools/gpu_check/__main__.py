"""Checks and times the CUDA kernels, and whole models on them. docs/gpu.md describes the parts.

The exit status is 1 if a case is wrong, crashes or is not run. A missed target is only reported.
"""

import argparse
import importlib.util
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from tools.gpu_check import benchmark, build, compare, models, pipeline, sanitize, summary
from tools.gpu_check.isolation import Part, outcomes
from tools.gpu_check.run import Run

PARTS = {
    "compare": Part(compare.checks, case_seconds=60),
    "models": Part(models.checks, case_seconds=600, process_each=True),
    "pipeline": Part(pipeline.checks, case_seconds=300, process_each=True),
    "time": Part(benchmark.checks, case_seconds=60),
    "sanitize": Part(sanitize.checks, case_seconds=600, process_each=True),
}
_MIN_COMPUTE_CAPABILITY = 8  # The kernels need sm_80.
_MODEL_PARTS = "models", "pipeline"
_MODULES_FOR_MODELS = (
    "einops",
    "filelock",
    "jinja2",
    "ml_dtypes",
    "PIL",
    "psutil",
    "pydantic",
    "safetensors",
    "tokenizers",
)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; may be repeated")
    parser.add_argument(
        "--case", action="append", metavar="TEXT", help="only cases whose name has this; may be repeated"
    )
    parser.add_argument("--emulate", action="store_true", help="without a GPU: small sizes on the emulator")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="rewritten with all results as each arrives"
    )
    parser.add_argument("--seconds", type=float, default=285, help="that a part may take (default: 285)")
    parser.add_argument(
        "--library", type=Path, metavar="FILE", help="keep the build here, or take it from here"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random inputs")
    options = parser.parse_args()
    if not options.emulate and not _has_supported_gpu():
        parser.error("torch sees no GPU of sm_80 or newer; --emulate needs none")
    missing = [name for name in _MODULES_FOR_MODELS if not importlib.util.find_spec(name)]
    for part in _MODEL_PARTS:
        if missing and part in (options.only or PARTS):
            parser.error(
                f"the part `{part}` needs {', '.join(missing)}: see tools/gpu_check/requirements.txt"
            )
    return options


def _has_supported_gpu() -> bool:
    if not torch.cuda.is_available():
        return False
    major, _ = torch.cuda.get_device_capability()
    return bool(major >= _MIN_COMPUTE_CAPABILITY)


def _library(options: argparse.Namespace, scratch: Path) -> Path:
    """Returns the kernels' library, and builds it first unless it exists."""
    library: Path = (options.library or scratch / "library.so").resolve()
    if library.exists():
        return library
    if options.emulate:
        built = build.for_emulator(scratch)
    else:
        major, minor = torch.cuda.get_device_capability()
        built = build.for_gpu(10 * major + minor, scratch)
    _write_atomically(library, built.read_bytes())
    return library


def _write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that no reader sees half of it, even if the run is cut off."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def _json_value(figure: Any) -> Any:
    """Replaces infinity and NaN, which JSON cannot hold, with None."""
    if isinstance(figure, float) and not math.isfinite(figure):
        return None
    return figure


def _run_part(name: str, run: Run, options: argparse.Namespace, report: dict[str, Any]) -> None:
    """Runs the part's chosen cases, adds their results to the report, and prints their summary."""
    part = PARTS[name]
    cases = list(part.checks(run))
    if options.case:
        cases = [case for case in cases if any(text in case for text in options.case)]

    start = time.monotonic()
    results = []
    for case, outcome in outcomes(part, run, cases, options.seconds):
        figures = {key: _json_value(value) for key, value in outcome.figures.items()}
        result = {"part": name, "case": case, "fault": outcome.fault, **figures}
        results.append(result)
        report["results"].append(result)
        if options.json:
            _write_atomically(options.json, json.dumps(report, indent=1).encode())
    print(*summary.lines(name, results, time.monotonic() - start), sep="\n", flush=True)


def main() -> bool:
    """Runs the chosen parts. Returns whether there were cases, and all of them passed."""
    options = _parse()
    start = time.monotonic()
    machine = "The emulator, whose times mean nothing" if options.emulate else torch.cuda.get_device_name()
    report: dict[str, Any] = {
        "machine": machine,
        "torch": torch.__version__,
        "seed": options.seed,
        "results": [],
    }
    with tempfile.TemporaryDirectory() as scratch:
        library = _library(options, Path(scratch))
        run = Run(library, Path(scratch), options.emulate, options.seed)
        print(f"{machine}; torch {torch.__version__}; built in {time.monotonic() - start:.0f} s", flush=True)
        for name in options.only or PARTS:
            _run_part(name, run, options, report)
    if not report["results"]:
        return False
    return not any(result["fault"] for result in report["results"])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
