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

from fastdeploy_vl.core import host
from fastdeploy_vl.core.quantization import SCHEMES
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.inputs.builder import PromptBuilder
from tools.benchmark import launch
from tools.benchmark.ceilings import ceilings
from tools.benchmark.inputs import positive
from tools.benchmark.job import OURS, Job
from tools.benchmark.report import report
from tools.benchmark.turns import measure
from tools.benchmark.workload import Workload, conversation, dense_page
from tools.random_checkpoint import write_checkpoint
from tools.shapes import SHAPES

_PEER_DTYPES = dict.fromkeys(("transformers", "vllm"), ("bfloat16", "float32")) | {"llama.cpp": ("f16",)}
_AXES = {"context": [400, 1500, 4000], "requests": [1, 8, 32], "tiles": [1, 4, 10]}
_INVOICE = Path(__file__).parents[2] / "tests/golden/images/page.png"
_PAGE_MODEL = "ibm-granite/granite-docling-258M"


def _peer(text: str) -> list[dict[str, str]]:
    """Without a dtype, once for each."""
    name, _, program = text.partition("=")
    engine, _, dtype = name.partition(":")
    if engine not in _PEER_DTYPES:
        raise argparse.ArgumentTypeError(f"the peers are {', '.join(_PEER_DTYPES)}")
    if not (found := shutil.which(os.path.expanduser(program))):
        raise argparse.ArgumentTypeError(f"{program!r} is not a program")
    dtypes = [dtype] if dtype else _PEER_DTYPES[engine]
    return [{"engine": engine, "dtype": each, "program": os.path.abspath(found)} for each in dtypes]


def _axis(text: str) -> tuple[str, list[int]]:
    name, _, values = text.partition("=")
    if name not in _AXES:
        raise argparse.ArgumentTypeError(f"the axes are {', '.join(_AXES)}")
    return name, list(map(positive, values.split(","))) if values else _AXES[name]


def parse_arguments(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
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
    args = parser.parse_args(arguments)
    page = {"model": _PAGE_MODEL, "tokens": 768, "requests": 1, "mm_processor_kwargs": {}}
    for name, value in ({"image": _INVOICE, "tokens": 64, "requests": 8} if args.model else page).items():
        setattr(args, name, value if getattr(args, name) is None else getattr(args, name))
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
    """Any download happens here, outside the measured start."""
    import_paddle()
    from fastdeploy_vl.models.registry import open_family

    model = args.model
    if not (image := args.image):
        dense_page().save(image := scratch / "page.png")
    if _is_shape(model):
        shape = SHAPES[model].with_layers(args.layers) if args.layers else SHAPES[model]
        write_checkpoint(shape, model := scratch)  # it checks the free disk first
    family = open_family(model)
    processor, options = family.processor(), args.mm_processor_kwargs
    if options is None:
        options = {"do_image_splitting": False} if hasattr(processor.options, "do_image_splitting") else {}
    job = Job(
        engine=OURS,
        program=sys.executable,
        model=str(family.checkpoint.folder),
        image=str(image),
        repeats=args.repeats or (3 if args.scaling is None else 1),
        vocab_size=family.decoder.vocab_size,
        context=family.decoder.context,
        processor_kwargs=options,
        random_weights=_is_shape(args.model),
        scaling={} if args.scaling is None else dict(args.scaling or _AXES),
        **{name: getattr(args, name) for name in ("dtype", "threads", "tokens", "requests", "prompt_tokens")},
        **{name: getattr(args, name) for name in ("quantization", "gguf", "eager")},
    )
    longest = max([job.prompt_tokens, *job.scaling.get("context", [])])
    if not job.prompt_tokens or "tiles" in job.scaling:
        (request,) = Workload(job).requests(job.point("tiles", job.max_images))
        builder = PromptBuilder(processor, processor.options.overridden(options), job.context)
        prompt = builder.from_messages(conversation(request))
        longest = max(longest, len(prompt.token_ids))
    if (needed := longest + job.tokens) > job.context:
        raise SystemExit(f"the longest request has {needed} tokens, but the model's context is {job.context}")
    # The spare tokens are for a peer whose template is a little longer.
    return replace(job, context=min(job.context, 256 * math.ceil((needed + 16) / 256)))


def run(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    with contextlib.ExitStack() as stack:
        ours = _our_job(args, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        common = {"model": args.model, "workload": "text" if ours.prompt_tokens else "image"}
        common |= {name: getattr(ours, name) for name in ("threads", "tokens", "requests", "repeats")}
        common |= {"layers": args.layers} if args.layers else {}
        common |= {} if args.no_ceilings else ceilings(ours.threads)
        labels, processes = [], []
        for job in [ours, *(replace(ours, quantization=None, **peer) for peer in args.peer)]:
            labels.append({"engine": job.engine, "dtype": job.quantization or job.dtype})
            print("starting", *labels[-1].values(), file=sys.stderr)
            processes.append(launch.Process(job, stack))
        print("measuring", file=sys.stderr)
        results = [label | common | one for label, one in zip(labels, measure(processes, ours), strict=True)]
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report(results))
    return int(any("error" in result for result in results))
