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
    "compare": Part(compare.checks, 60),
    "models": Part(models.checks, 600, process_each=True),
    "pipeline": Part(pipeline.checks, 300, process_each=True),
    "time": Part(benchmark.checks, 60),
    "sanitize": Part(sanitize.checks, 600, process_each=True),
}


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
    if not options.emulate and not (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8):
        parser.error("torch sees no GPU of sm_80 or newer; --emulate needs none")
    needed = [
        "einops",
        "filelock",
        "jinja2",
        "ml_dtypes",
        "PIL",
        "psutil",
        "pydantic",
        "safetensors",
        "tokenizers",
    ]
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    for part in ("models", "pipeline"):
        if missing and part in (options.only or PARTS):
            parser.error(
                f"the part `{part}` needs {', '.join(missing)}: see tools/gpu_check/requirements.txt"
            )
    return options


def _library(options: argparse.Namespace, scratch: Path) -> Path:
    library: Path = (options.library or scratch / "library.so").resolve()
    if not library.exists():
        major, minor = (0, 0) if options.emulate else torch.cuda.get_device_capability()
        built = build.for_emulator(scratch) if options.emulate else build.for_gpu(10 * major + minor, scratch)
        _replace(library, built.read_bytes())
    return library


def _replace(path: Path, content: bytes) -> None:
    """A reader, or a run that is cut off, never leaves or sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name(f"{path.name}.partial")).write_bytes(content)
    partial.replace(path)


def main() -> bool:
    options, start = _parse(), time.monotonic()
    machine = "The emulator, whose times mean nothing" if options.emulate else torch.cuda.get_device_name()
    report: dict[str, Any] = {
        "machine": machine,
        "torch": torch.__version__,
        "seed": options.seed,
        "results": [],
    }
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(_library(options, Path(scratch)), Path(scratch), options.emulate, options.seed)
        print(f"{machine}; torch {torch.__version__}; built in {time.monotonic() - start:.0f} s", flush=True)
        for name in options.only or PARTS:
            cases = [
                case for case in PARTS[name].checks(run) if any(text in case for text in options.case or [""])
            ]
            results, start = [], time.monotonic()
            for case, outcome in outcomes(PARTS[name], run, cases, options.seconds):
                figures = {
                    key: None if value in (math.inf, -math.inf) or value != value else value
                    for key, value in outcome.figures.items()
                }
                results.append({"part": name, "case": case, "fault": outcome.fault, **figures})
                report["results"].append(results[-1])
                if options.json:
                    _replace(options.json, json.dumps(report, indent=1).encode())
            print(*summary.lines(name, results, time.monotonic() - start), sep="\n", flush=True)
    return bool(report["results"]) and not any(result["fault"] for result in report["results"])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
