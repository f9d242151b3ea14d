"""`fastdeploy-vl doctor` checks the kernels, and optionally a model's files and answers."""

import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import fastdeploy_vl
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.options import EngineKind, flag
from fastdeploy_vl.cli.terminal import print_result
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.plugin.installation import check_fastdeploy


def doctor(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(help="Also verify this model's checksums, and run it.")
    ] = None,
    engine: Annotated[
        EngineKind, flag("fastdeploy tests MODEL's server, with `serve`'s flags.")
    ] = EngineKind.EMBEDDED,
    mm_processor_kwargs: options.MmProcessorKwargs = None,
    revision: options.Revision = None,
) -> None:
    """Build the kernels, and check each against its reference. Exits with 1 if any is missing or wrong."""
    checks_server = engine is EngineKind.FASTDEPLOY
    flags = context.args
    if model and model.startswith("-"):  # Typer took an unknown flag for the model.
        flags = [model]
    if checks_server:
        _check_server_arguments(model, flags)
        check_fastdeploy()
    elif flags:
        raise InputError(f"doctor takes {flags[0]} only with --engine fastdeploy: see --help")
    overrides = options.processor_kwargs(mm_processor_kwargs)
    environment = dict(os.environ)  # Importing Paddle changes the environment.
    import_paddle()
    import paddle

    print(
        f"fastdeploy-vl {fastdeploy_vl.__version__}, Python {platform.python_version()}, "
        f"Paddle {paddle.__version__}"
    )
    print(f"{host.usable_cores()} cores, {host.available_memory() / 1e9:.1f} GB of memory available")
    healthy = _check_kernels(list_all=not checks_server)
    if model is not None:
        if not _check_files(model, revision):
            raise typer.Exit(1)
        if checks_server:
            from fastdeploy_vl.cli.server_checks import check_server

            healthy &= check_server(model, revision, flags, overrides, environment)
        else:
            _check_model(model, revision, overrides)
    raise typer.Exit(0 if healthy else 1)


def _check_server_arguments(model: str | None, flags: Sequence[str]) -> None:
    if not model or model.startswith("-"):
        raise InputError("--engine fastdeploy needs a MODEL, before any of FastDeploy's flags")
    if any(word.replace("_", "-").startswith("--lora-modules") for word in flags):
        raise InputError("doctor checks no adapter: merge it with `convert --lora`, and check that folder")


def _check_kernels(*, list_all: bool) -> bool:
    """Tells whether all CPU and GPU kernels match their references. Wrong ones are always listed."""
    from fastdeploy_vl.ops import native
    from fastdeploy_vl.ops.selfcheck import SelfCheck

    kernels = native.library()
    if kernels is None:
        print("kernels: none, so Paddle's built-in operators run")
        return False
    print(f"kernels: {kernels.instruction_set}, in {kernels.path}")

    healthy = True
    checks = SelfCheck()
    for name, check in checks.all_ops().items():
        deviation = check()
        agrees = deviation <= checks.tolerance_of(name)
        if not agrees:
            healthy = False
        if list_all or not agrees:
            verdict = "ok" if agrees else "WRONG"
            print(f"  {name:<18}{verdict:<7}differs by {deviation:.0e}")
    for gpu in native.gpus():
        if not _check_gpu(gpu, list_all):
            healthy = False
    return healthy


def _check_gpu(gpu: str, list_all: bool) -> bool:
    """Tells whether the GPU has kernels, and all of them match their references."""
    from fastdeploy_vl.ops import trust

    verdicts = trust.vet(gpu, again=True)
    if not verdicts:
        print(f"{gpu}: no kernels; they need nvcc, a driver for its CUDA version, and sm_80 or newer")
        return False
    print(f"{gpu}: CUDA kernels")
    for name, agreed in verdicts.items():
        if list_all or not agreed:
            print(f"  {name:<18}{'ok' if agreed else 'WRONG'}")
    return all(verdicts.values())


def _check_files(model: str, revision: str | None) -> bool:
    """Verifies the model's checksums, and tells whether they hold. A folder that needs none passes."""
    from fastdeploy_vl.checkpoint import checksums
    from fastdeploy_vl.models.registry import open_family

    folder = Path(os.path.expanduser(model))
    needs_checksums = checksums.exist(folder)  # This is asked first, since a damaged folder may not open.
    if not needs_checksums:
        checkpoint = open_family(model, revision).checkpoint
        folder = checkpoint.folder
        is_prepared = folder.resolve().is_relative_to(host.cache_folder().resolve() / "fastdeploy")
        needs_checksums = checksums.exist(folder) or (checkpoint.converted and not is_prepared)
    if not needs_checksums:
        print("checksums: none; only the folders that `convert` writes have them")
        return True

    faults = checksums.verify(folder) if checksums.exist(folder) else [f"{checksums.CHECKSUMS} is missing"]
    print(f"checksums: {'WRONG; copy or convert the model again' if faults else 'ok'}")
    for fault in faults:
        print_result(f"  {fault}")
    return not faults


def _check_model(model: str, revision: str | None, overrides: Mapping[str, Any] | None) -> None:
    """Loads the model, and has it generate a few tokens about an image."""
    from PIL import Image

    content = [
        {"type": "image", "image": Image.new("RGB", (512, 64), "red")},
        {"type": "text", "text": "Describe it."},
    ]
    params = fastdeploy_vl.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    with fastdeploy_vl.Predictor(
        model, revision=revision, max_num_seqs=1, mm_processor_kwargs=overrides
    ) as predictor:
        reply = predictor.chat([{"role": "user", "content": content}], params)
    print(
        f"model: ok; it has a context of {predictor.max_model_len} tokens, "
        f"and answered in {reply.timings.total:.1f} s"
    )
