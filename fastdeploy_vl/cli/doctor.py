"""`fastdeploy-vl doctor`."""

import os
import platform
from collections.abc import Mapping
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
    served = engine is EngineKind.FASTDEPLOY
    flags = [model] if model and model.startswith("-") else context.args
    if served:
        if not model or model.startswith("-"):
            raise InputError("--engine fastdeploy needs a MODEL, before any of FastDeploy's flags")
        if any(flag.replace("_", "-").startswith("--lora-modules") for flag in flags):
            raise InputError(
                "doctor checks no adapter: merge it with `convert --lora`, and check that folder"
            )
        check_fastdeploy()
    elif flags:
        raise InputError(f"doctor takes {flags[0]} only with --engine fastdeploy: see --help")
    overrides = options.processor_kwargs(mm_processor_kwargs)
    inherited = dict(os.environ)  # before Paddle's import changes it
    import_paddle()
    import paddle

    print(
        f"fastdeploy-vl {fastdeploy_vl.__version__}, Python {platform.python_version()}, "
        f"Paddle {paddle.__version__}"
    )
    print(f"{host.usable_cores()} cores, {host.available_memory() / 1e9:.1f} GB of memory available")
    healthy = _check_kernels(list_all=not served)
    if model is not None:
        if not _check_files(model, revision):
            raise typer.Exit(1)
        if served:
            from fastdeploy_vl.cli.server_checks import check_server

            healthy &= check_server(model, revision, flags, overrides, inherited)
        else:
            _check_model(model, revision, overrides)
    raise typer.Exit(0 if healthy else 1)


def _check_kernels(*, list_all: bool) -> bool:
    from fastdeploy_vl.ops import native
    from fastdeploy_vl.ops.selfcheck import SelfCheck

    if (kernels := native.library()) is None:
        print("kernels: none, so Paddle's built-in operators run")
        return False
    print(f"kernels: {kernels.instruction_set}, in {kernels.path}")
    checks, agreed = SelfCheck(), []
    for name, check in checks.all_ops().items():
        agreed.append((deviation := check()) <= checks.tolerance_of(name))
        if list_all or not agreed[-1]:
            print(f"  {name:<18}{'ok' if agreed[-1] else 'WRONG':<7}differs by {deviation:.0e}")
    on_gpus = [_check_gpu(gpu, list_all) for gpu in native.gpus()]
    return all(agreed) and all(on_gpus)


def _check_gpu(gpu: str, list_all: bool) -> bool:
    from fastdeploy_vl.ops import trust

    verdicts = trust.vet(gpu, again=True)
    needs = "nvcc, a driver for its CUDA version, and sm_80 or newer"
    print(f"{gpu}: CUDA kernels" if verdicts else f"{gpu}: no kernels; they need {needs}")
    for name, agreed in verdicts.items():
        if list_all or not agreed:
            print(f"  {name:<18}{'ok' if agreed else 'WRONG'}")
    return bool(verdicts) and all(verdicts.values())


def _check_files(model: str, revision: str | None) -> bool:
    from fastdeploy_vl.checkpoint import checksums
    from fastdeploy_vl.models.registry import open_family

    folder = Path(os.path.expanduser(model))
    expected = checksums.exist(folder)  # asked first, since a damaged folder may not open
    if not expected:
        checkpoint = open_family(model, revision).checkpoint
        folder = checkpoint.folder
        prepared = folder.resolve().is_relative_to(host.cache_folder().resolve() / "fastdeploy")
        expected = checksums.exist(folder) or (checkpoint.converted and not prepared)
    if not expected:
        print("checksums: none; only the folders that `convert` writes have them")
        return True
    faults = checksums.verify(folder) if checksums.exist(folder) else [f"{checksums.CHECKSUMS} is missing"]
    print(f"checksums: {'WRONG; copy or convert the model again' if faults else 'ok'}")
    for fault in faults:
        print_result(f"  {fault}")
    return not faults


def _check_model(model: str, revision: str | None, overrides: Mapping[str, Any] | None) -> None:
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
