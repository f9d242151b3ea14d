"""The command that starts FastDeploy's OpenAI server for a model. Imports no FastDeploy."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.flat_config import ARCHITECTURE, DEFAULT_DTYPE, PLUGIN_NAME, served_decoder
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops.step import BLOCK_SIZE
from fastdeploy_vl.plugin.choice import Deployment, choose
from fastdeploy_vl.plugin.folder import (
    architecture_of,
    check_requantization,
    check_servable,
    is_native,
    is_prequantized,
    prepare_folder,
)
from fastdeploy_vl.plugin.installation import SERVER, expected_release
from fastdeploy_vl.plugin.launch.settings import shipped_config
from fastdeploy_vl.protocol.callers import ALLOWED_HOSTS_VARIABLE
from fastdeploy_vl.protocol.limits import REQUEST_LIMITS

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_LONGEST_DEFAULT_CONTEXT = 32768  # FastDeploy sizes buffers by it, for every sequence


@dataclass(frozen=True)
class Launch:
    variables: Mapping[str, str]  # to add to the environment
    command: Sequence[str]

    def shell_line(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join(self.command)])


def plan_launch(
    model: str,
    flags: Sequence[str],
    access: ImageAccess,
    dtype: str = "auto",
    allowed_hosts: Sequence[str] = (),
    weights: Path | None = None,
    **limits: int,
) -> Launch:
    """Prepares the folder. `flags` are FastDeploy's: they win over the YAML, and that over our defaults.

    `weights` is a folder that takes the place of the model's own.
    """
    if dtype not in _DTYPES:
        raise InputError(f"--dtype must be one of {', '.join(_DTYPES)}, not {brief(dtype)}")
    if _flag(flags, "model") is not None:
        raise InputError("give the model as the first argument, without --model")
    own_config = _flag(flags, "config")
    settings = {} if own_config is None else _read_settings(Path(own_config))
    family = open_family(weights or model)
    check_servable(family.checkpoint)
    config = shipped_config(family) if own_config is None else None
    if config:
        settings = _read_settings(config)
        if settings["max_model_len"] > family.decoder.context:
            # This checkpoint has a shorter context than the original, so our default must win.
            del settings["max_model_len"]

    context = min(family.decoder.context, _LONGEST_DEFAULT_CONTEXT)
    defaults = {
        "host": "127.0.0.1",
        "served_model_name": model,
        "max_model_len": max(context // BLOCK_SIZE, 1) * BLOCK_SIZE,
    }
    _check_deployment(family, dtype, lambda key: _setting(flags, settings, key))
    command = [sys.executable, "-m", SERVER, "--model", str(_served_folder(family, dtype))]
    if config:
        command += ["--config", str(config)]
    for key, value in defaults.items():
        if settings.get(key) in (None, "") and _flag(flags, key) is None:
            command += [f"--{key.replace('_', '-')}", str(value)]
    variables = _variables(family, access) | {
        REQUEST_LIMITS[name]: str(most) for name, most in limits.items()
    }
    variables[ALLOWED_HOSTS_VARIABLE] = ",".join(allowed_hosts)
    # Tokens return over a System V queue by default, whose messages are too small for logprobs.
    if _setting(flags, settings, "enable_logprob") or not expected_release().has_own_token_queue:
        variables["FD_USE_GET_SAVE_OUTPUT_V1"] = "1"
    return Launch(variables, [*command, *flags])


def _check_deployment(family: Family, dtype: str, setting: Callable[[str], Any]) -> None:
    """Refuses at once what flags rule out. The worker checks again, with the GPU and its whole config."""
    sizes = [str(setting(f"{kind}_parallel_size") or 1) for kind in ("tensor", "data")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise InputError(f"the parallel sizes must be whole numbers of at least 1, not {' and '.join(sizes)}")
    check_requantization(family, str(setting("quantization")))
    ranks, copies = map(int, sizes)
    deployment = Deployment(
        dtype=DEFAULT_DTYPE if dtype == "auto" else dtype,
        tensor_parallel=ranks,
        expert_parallel=ranks * copies if setting("enable_expert_parallel") else 1,
        quantized=setting("quantization") in ("wint8", "wint4"),
        native=is_native(family.checkpoint),
    )
    choose(served_decoder(family.decoder), deployment, ())


def _served_folder(family: Family, dtype: str) -> Path:
    folder = family.checkpoint.folder.absolute()
    if is_native(family.checkpoint):
        return prepare_folder(family) if is_prequantized(family.checkpoint) else folder
    if dtype == "auto":
        return folder if architecture_of(folder) == ARCHITECTURE else prepare_folder(family)
    return prepare_folder(family, dtype)


def _variables(family: Family, access: ImageAccess) -> dict[str, str]:
    plugins = dict.fromkeys([*os.environ.get("FD_PLUGINS", "").split(","), PLUGIN_NAME])
    variables = {"FD_PLUGINS": ",".join(filter(None, plugins)), "DO_NOT_TRACK": "1"}
    if isinstance(family.decoder.attention, LatentHeads):
        variables["FD_ATTENTION_BACKEND"] = "MLA_ATTN"
    return variables | access.environment()


def _setting(flags: Sequence[str], settings: Mapping[str, Any], key: str) -> Any:
    """From the flags, or else the YAML. A flag named `enable_...` takes no value."""
    if (value := _flag(flags, key)) is None:
        return settings.get(key)
    return key.startswith("enable_") or value


def _flag(flags: Sequence[str], key: str) -> str | None:
    """Its last value, which is the one that FastDeploy takes."""
    wanted, found = f"--{key.replace('_', '-')}", None
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        name, joined, value = flag.partition("=")
        if name == wanted:
            found = value if joined else following
    return found


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"--config {path} must hold lines such as `max_num_seqs: 64`")
    return settings
