"""Builds the command that starts FastDeploy's OpenAI server for a model. Imports no FastDeploy."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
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
_MAX_DEFAULT_CONTEXT = 32768  # This is in tokens. FastDeploy sizes buffers by it, for every sequence.


@dataclass(frozen=True)
class Launch:
    """A command, and the variables to add to its environment."""

    variables: Mapping[str, str]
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
    """Prepares the model's folder, and returns the command that serves it.

    `flags` are FastDeploy's. They win over the YAML, and that wins over our defaults. `weights` is a folder
    that takes the place of the model's own. `limits` are named as in `REQUEST_LIMITS`, and reach the server
    as environment variables.
    """
    if dtype not in _DTYPES:
        raise InputError(f"--dtype must be one of {', '.join(_DTYPES)}, not {brief(dtype)}")
    if _flag_value(flags, "model") is not None:
        raise InputError("give the model as the first argument, without --model")
    user_config = _flag_value(flags, "config")
    settings = {} if user_config is None else _read_settings(Path(user_config))
    family = open_family(weights or model)
    check_servable(family.checkpoint)
    our_config = shipped_config(family) if user_config is None else None
    if our_config:
        settings = _read_settings(our_config)
        if settings["max_model_len"] > family.decoder.context:
            # This checkpoint has a shorter context than the original, so our default must win.
            del settings["max_model_len"]
    _check_deployment(family, dtype, flags, settings)

    command = [sys.executable, "-m", SERVER, "--model", str(_served_folder(family, dtype))]
    if our_config:
        command += ["--config", str(our_config)]
    command += _default_flags(family, model, flags, settings)
    command += flags

    variables = _variables(family, access)
    for name, limit in limits.items():
        variables[REQUEST_LIMITS[name]] = str(limit)
    variables[ALLOWED_HOSTS_VARIABLE] = ",".join(allowed_hosts)
    # Tokens return over a System V queue by default, whose messages are too small for logprobs.
    if _setting(flags, settings, "enable_logprob") or not expected_release().has_own_token_queue:
        variables["FD_USE_GET_SAVE_OUTPUT_V1"] = "1"
    return Launch(variables, command)


def _default_flags(
    family: Family, model: str, flags: Sequence[str], settings: Mapping[str, Any]
) -> list[str]:
    """Returns our defaults as flags, for the settings that neither the flags nor the YAML give."""
    context = min(family.decoder.context, _MAX_DEFAULT_CONTEXT)
    blocks = max(context // BLOCK_SIZE, 1)
    defaults = {"host": "127.0.0.1", "served_model_name": model, "max_model_len": blocks * BLOCK_SIZE}
    added = []
    for key, value in defaults.items():
        if settings.get(key) in (None, "") and _flag_value(flags, key) is None:
            added += [_flag_name(key), str(value)]
    return added


def _check_deployment(family: Family, dtype: str, flags: Sequence[str], settings: Mapping[str, Any]) -> None:
    """Refuses at once what flags rule out. The worker checks again, with the GPU and its whole config."""
    tensor_size = str(_setting(flags, settings, "tensor_parallel_size") or 1)
    data_size = str(_setting(flags, settings, "data_parallel_size") or 1)
    if not all(size.isdecimal() and int(size) > 0 for size in (tensor_size, data_size)):
        raise InputError(
            f"the parallel sizes must be whole numbers of at least 1, not {tensor_size} and {data_size}"
        )
    quantization = _setting(flags, settings, "quantization")
    check_requantization(family, str(quantization))

    expert_parallel = 1
    if _setting(flags, settings, "enable_expert_parallel"):
        expert_parallel = int(tensor_size) * int(data_size)
    deployment = Deployment(
        dtype=DEFAULT_DTYPE if dtype == "auto" else dtype,
        tensor_parallel=int(tensor_size),
        expert_parallel=expert_parallel,
        quantized=quantization in ("wint8", "wint4"),
        native=is_native(family.checkpoint),
    )
    # Only the refusals matter here. Which of our kernels work is not known until a worker has its GPU.
    choose(served_decoder(family.decoder), deployment, working=())


def _served_folder(family: Family, dtype: str) -> Path:
    """Returns the checkpoint's own folder if FastDeploy can read that.

    Otherwise it prepares one in the cache, with a config for FastDeploy and links to the checkpoint's files.
    """
    folder = family.checkpoint.folder.absolute()
    if is_native(family.checkpoint):
        return prepare_folder(family) if is_prequantized(family.checkpoint) else folder
    if dtype == "auto":
        return folder if architecture_of(folder) == ARCHITECTURE else prepare_folder(family)
    return prepare_folder(family, dtype)


def _variables(family: Family, access: ImageAccess) -> dict[str, str]:
    plugins = [name for name in os.environ.get("FD_PLUGINS", "").split(",") if name]
    unique_plugins = dict.fromkeys([*plugins, PLUGIN_NAME])
    variables = {"FD_PLUGINS": ",".join(unique_plugins), "DO_NOT_TRACK": "1"}
    if isinstance(family.decoder.attention, LatentHeads):
        variables["FD_ATTENTION_BACKEND"] = "MLA_ATTN"
    return variables | access.environment()


def _setting(flags: Sequence[str], settings: Mapping[str, Any], key: str) -> Any:
    """Returns a setting's value from the flags, or else from the YAML."""
    value = _flag_value(flags, key)
    if value is None:
        return settings.get(key)
    if key.startswith("enable_"):  # Such a flag takes no value.
        return True
    return value


def _flag_value(flags: Sequence[str], key: str) -> str | None:
    """Returns a flag's last value, which is the one that FastDeploy takes, or None if it is not given."""
    wanted = _flag_name(key)
    value = None
    for word, next_word in zip(flags, [*flags[1:], ""], strict=False):
        name, equals_sign, joined_value = word.partition("=")
        if name == wanted:
            value = joined_value if equals_sign else next_word
    return value


def _flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"--config {path} must hold lines such as `max_num_seqs: 64`")
    return settings
