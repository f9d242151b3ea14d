"""Measures a model's speed and memory on this CPU, beside other engines. See docs/benchmarks.md."""

import argparse
import contextlib
import json
import math
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdeploy_vl.core import host
from fastdeploy_vl.core.quantization import SCHEMES
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.inputs.builder import PromptBuilder
from fastdeploy_vl.inputs.processor import Processor
from tools.benchmark import launch
from tools.benchmark.ceilings import ceilings
from tools.benchmark.inputs import positive
from tools.benchmark.job import OURS, Job
from tools.benchmark.report import report
from tools.benchmark.turns import measure
from tools.benchmark.workload import Workload, conversation, dense_page
from tools.random_checkpoint import write_checkpoint
from tools.shapes import SHAPES

_PEER_DTYPES = {
    "transformers": ("bfloat16", "float32"),
    "vllm": ("bfloat16", "float32"),
    "llama.cpp": ("f16",),
}
# These are the values that `--scaling` measures on each axis, unless it is given others.
_AXES = {"context": [400, 1500, 4000], "requests": [1, 8, 32], "tiles": [1, 4, 10]}
_INVOICE = Path(__file__).parents[2] / "tests/golden/images/page.png"
_PAGE_MODEL = "ibm-granite/granite-docling-258M"
# These apply if no model is named. A generated page of dense text is then read.
_PAGE_DEFAULTS: dict[str, Any] = {
    "model": _PAGE_MODEL,
    "tokens": 768,
    "requests": 1,
    "mm_processor_kwargs": {},
}
_NAMED_MODEL_DEFAULTS = {"image": _INVOICE, "tokens": 64, "requests": 8}
_SPARE_TOKENS = 16  # The context has this much room for a peer whose chat template is a little longer.
_CONTEXT_MULTIPLE = 256  # tokens


def _peer(text: str) -> list[dict[str, str]]:
    """Parses NAME[:DTYPE]=PROGRAM. A peer that is given no dtype runs once in each of its usual ones."""
    name, _, program = text.partition("=")
    engine, _, dtype = name.partition(":")
    if engine not in _PEER_DTYPES:
        raise argparse.ArgumentTypeError(f"the peers are {', '.join(_PEER_DTYPES)}")
    found = shutil.which(os.path.expanduser(program))
    if not found:
        raise argparse.ArgumentTypeError(f"{program!r} is not a program")
    dtypes = [dtype] if dtype else _PEER_DTYPES[engine]
    return [{"engine": engine, "dtype": each, "program": os.path.abspath(found)} for each in dtypes]


def _axis(text: str) -> tuple[str, list[int]]:
    """Parses AXIS[=N,...]."""
    name, _, values = text.partition("=")
    if name not in _AXES:
        raise argparse.ArgumentTypeError(f"the axes are {', '.join(_AXES)}")
    if not values:
        return name, _AXES[name]
    return name, [positive(value) for value in values.split(",")]


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        help=f"by default {_PAGE_MODEL} reads a page. "
        f"Else a folder, a hub name, or for random weights one of: {', '.join(SHAPES)}",
    )
    add("--layers", type=positive, help="cuts a shape's decoder and tower to that many, for every engine")
    add("--image", type=Path)
    add("--prompt-tokens", type=positive, default=0, help="that many random ids instead of an image")
    add("--tokens", type=positive, help="in each reply: 64, or 768 for the page")
    add("--requests", type=positive, help="at once: 8, or for the page 1, which skips that measurement")
    add("--repeats", type=positive, help="3, or 1 with --scaling")
    add("--threads", type=positive, default=host.usable_cores())
    add("--dtype", default="auto")
    add("--quantization", choices=SCHEMES)
    add("--mm-processor-kwargs", type=json.loads, help="JSON; by default SmolVLM's splitting is off")
    add(
        "--scaling", type=_axis, nargs="*", metavar="AXIS[=N,...]", help=f"of {', '.join(_AXES)}; all if none"
    )
    add("--peer", type=_peer, action="extend", default=[], metavar="NAME[:DTYPE]=PROGRAM")
    add("--gguf", help="llama.cpp's folder, with model-DTYPE.gguf and mmproj-DTYPE.gguf")
    add("--eager", action="store_true", help="vLLM without torch.compile")
    add("--no-ceilings", action="store_true")
    add("--json", type=Path, metavar="FILE")


def parse_arguments(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    _add_arguments(parser)
    args = parser.parse_args(arguments)
    defaults = _NAMED_MODEL_DEFAULTS if args.model else _PAGE_DEFAULTS
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    if args.layers and not _is_shape(args.model):
        parser.error("--layers needs a shape as the model")
    if args.tokens < 2:
        parser.error("a decode rate needs --tokens of at least 2")
    if args.image and not args.image.is_file():
        parser.error(f"{args.image} is not a file")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"{args.json.parent} is not a folder")
    if not args.gguf and any(peer["engine"] == "llama.cpp" for peer in args.peer):
        parser.error("llama.cpp needs --gguf")
    return args


def _is_shape(model: str) -> bool:
    return model in SHAPES and not Path(model).exists()


def _our_job(args: argparse.Namespace, scratch: Path) -> Job:
    """Prepares the model and the image. Any download happens here, outside the measured start."""
    import_paddle()
    from fastdeploy_vl.models.registry import open_family

    image = args.image
    if not image:
        image = scratch / "page.png"
        dense_page().save(image)
    model = args.model
    if _is_shape(model):
        shape = SHAPES[model].with_layers(args.layers) if args.layers else SHAPES[model]
        write_checkpoint(shape, scratch)  # It checks the free disk first.
        model = scratch

    family = open_family(model)
    processor = family.processor()
    options = args.mm_processor_kwargs
    if options is None:
        options = {"do_image_splitting": False} if hasattr(processor.options, "do_image_splitting") else {}
    default_repeats = 3 if args.scaling is None else 1
    job = Job(
        engine=OURS,
        program=sys.executable,
        model=str(family.checkpoint.folder),
        dtype=args.dtype,
        threads=args.threads,
        tokens=args.tokens,
        repeats=args.repeats or default_repeats,
        requests=args.requests,
        prompt_tokens=args.prompt_tokens,
        image=str(image),
        vocab_size=family.decoder.vocab_size,
        context=family.decoder.context,
        processor_kwargs=options,
        scaling={} if args.scaling is None else dict(args.scaling or _AXES),
        quantization=args.quantization,
        gguf=args.gguf,
        eager=args.eager,
        random_weights=_is_shape(args.model),
    )
    return replace(job, context=_needed_context(job, processor))


def _needed_context(job: Job, processor: Processor[Any]) -> int:
    """Returns a context length for the job's longest request, and exits if the model's is too short."""
    max_prompt_tokens = max([job.prompt_tokens, *job.scaling.get("context", [])])
    if job.has_images:
        (request,) = Workload(job).requests(job.point("tiles", job.max_images))
        builder = PromptBuilder(processor, processor.options.overridden(job.processor_kwargs), job.context)
        prompt = builder.from_messages(conversation(request))
        max_prompt_tokens = max(max_prompt_tokens, len(prompt.token_ids))
    needed = max_prompt_tokens + job.tokens
    if needed > job.context:
        raise SystemExit(f"the longest request has {needed} tokens, but the model's context is {job.context}")
    rounded_up = _CONTEXT_MULTIPLE * math.ceil((needed + _SPARE_TOKENS) / _CONTEXT_MULTIPLE)
    return min(job.context, rounded_up)


def _common_fields(args: argparse.Namespace, job: Job) -> dict[str, Any]:
    """Returns what all engines' results share: the settings, and this machine's measured ceilings."""
    fields = {
        "model": args.model,
        "workload": "text" if job.prompt_tokens else "image",
        "threads": job.threads,
        "tokens": job.tokens,
        "requests": job.requests,
        "repeats": job.repeats,
    }
    if args.layers:
        fields["layers"] = args.layers
    if not args.no_ceilings:
        fields |= ceilings(job.threads)
    return fields


def run(args: argparse.Namespace) -> int:
    """Measures our engine and the peers, prints the report, and returns the exit status."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = _our_job(args, scratch)
        common = _common_fields(args, ours)
        peers = [replace(ours, quantization=None, **peer) for peer in args.peer]
        labels = []
        processes = []
        for job in [ours, *peers]:
            dtype = job.quantization or job.dtype
            labels.append({"engine": job.engine, "dtype": dtype})
            print("starting", job.engine, dtype, file=sys.stderr)
            processes.append(launch.Process(job, stack))
        print("measuring", file=sys.stderr)
        measured = measure(processes, ours)
        results = [label | common | figures for label, figures in zip(labels, measured, strict=True)]
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report(results))
    return 1 if any("error" in result for result in results) else 0
