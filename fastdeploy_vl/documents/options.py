"""The options of `parse` and `read_pages`, checked once and before any weights or servers are touched."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.runtime import paddle_folder
from fastdeploy_vl.core.validation import boolean, brief, listed, user_path, whole_number
from fastdeploy_vl.documents.sources.selection import PageRange, page_ranges
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.models.recipe import Choices, Recipe
from fastdeploy_vl.models.registry import FAMILIES, RECIPES, recipe_of, served_recipe

if TYPE_CHECKING:
    from fastdeploy_vl.engine.engine import Engine
    from fastdeploy_vl.predictor import Predictor

Location: TypeAlias = str | os.PathLike[str]

READ_VARIABLE = "FASTDEPLOY_VL_READ"

_PAGES_PER_SERVER = 8  # By default this many pages are in flight for each server, or for the embedded engine.
_MAX_BATCH_SIZE = 1024
_MAX_DPI = 2400


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """The keywords of reading as the user gave them. docs/documents.md describes each."""

    pages: str | Iterable[int] | None = None
    server: str | Sequence[str] | None = None
    api_key: str | None = None
    lora: Location | None = None
    revision: str | None = None
    family: str | None = None
    task: str | None = None
    prompt: str | None = None
    prompt_file: Location | None = None
    layout_model: Location | None = None
    read: str | None = None
    check: bool = True
    password: str | None = None
    dpi: int | None = None
    headers_footers: bool = False
    max_tokens: int | None = None
    batch_size: int | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    predictor_options: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelChoice:
    """The model that reads: one on servers, a predictor's engine, or else one that is loaded by name."""

    name: str | None
    servers: Sequence[str]
    api_key: str | None
    engine: "Engine | None"
    engine_options: Mapping[str, Any]
    adapter: str | None
    image_options: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True, repr=False)
class ReadingPlan:
    """The options of reading once they are checked, with all defaults filled in."""

    model: ModelChoice
    family: type[Recipe]
    # This may download files or start a detector, and remembers its result.
    choose_recipe: Callable[[], Recipe]
    auto: bool  # The model gets only what a page's PDF cannot tell.
    cores: int
    ranges: Sequence[PageRange]
    dpi: int
    batch_size: int
    max_tokens: int | None
    check: bool
    margins: bool
    password: str | None


def plan_reading(model: "Location | Predictor", options: ReadingOptions) -> ReadingPlan:
    """Checks the options, and finds the model's family. That comes last, since it may download files."""
    choice = _choose_model(model, options)
    if not isinstance(options.password, str | None):
        raise InputError("the password must be text")
    _check_choice("family", options.family, list(RECIPES))
    ranges = page_ranges(options.pages)
    check = boolean("check", options.check)
    batch_size = _optional_count("batch_size", options.batch_size, _MAX_BATCH_SIZE)
    dpi = _optional_count("dpi", options.dpi, _MAX_DPI)
    max_tokens = _optional_count("max_tokens", options.max_tokens)

    wants_auto = reads_auto(options.read)

    family, choices, has_own_prompt = _choose_family(choice, options)
    auto = wants_auto and check and not (has_own_prompt or options.task)
    choose_recipe = functools.cache(functools.partial(family.from_choices, choices))
    if not auto or options.layout_model is not None:
        choose_recipe()
    return ReadingPlan(
        model=choice,
        family=family,
        choose_recipe=choose_recipe,
        auto=auto,
        cores=choice.engine_options.get("num_threads") or host.usable_cores(),
        ranges=ranges,
        dpi=dpi or family.dpi,
        batch_size=batch_size or _PAGES_PER_SERVER * max(len(choice.servers), 1),
        max_tokens=max_tokens,
        check=check,
        margins=options.headers_footers,
        password=options.password,
    )


def reads_auto(read: str | None) -> bool:
    """Tells whether the option `read`, or else the environment, lets plain pages go without the model."""
    name = "read"
    if read is None:
        name = READ_VARIABLE
        read = os.environ.get(READ_VARIABLE) or "auto"
    _check_choice(name, read, ["auto", "model"])
    return read == "auto"


def check_task(family: type[Recipe], task: str | None, *, has_detector: bool = False) -> None:
    if not family.tasks and (task is not None or has_detector):
        raise InputError(f"the family {family.name} has no tasks and no layout model; is --family needed?")
    _check_choice("task", task, family.tasks)


def _choose_model(model: "Location | Predictor", options: ReadingOptions) -> ModelChoice:
    servers = _server_urls(options.server)
    name = None
    engine = None
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
    elif hasattr(model, "engine") and not servers:
        engine = model.engine
    else:
        raise InputError(f"model must be a name, or without a server a Predictor, not {brief(model)}")

    engine_options = dict(options.predictor_options or {})
    if options.revision is not None:
        engine_options["revision"] = options.revision
    # With a server, `num_threads` still limits the processes that read plain pages.
    unused = [name for name in engine_options if engine or (servers and name != "num_threads")]
    if unused:
        raise InputError(f"{', '.join(unused)}: only for a model that parse itself loads")
    EngineOptions(**engine_options)  # It raises for a wrong one, though the model may never be loaded.

    if not isinstance(options.mm_processor_kwargs, Mapping | None):
        raise InputError(f"mm_processor_kwargs must be a dict, not {brief(options.mm_processor_kwargs)}")
    if not isinstance(options.lora, str | os.PathLike | None) or options.lora == "":
        raise InputError(f"lora must be an adapter's name or folder, not {brief(options.lora)}")

    return ModelChoice(
        name=name,
        servers=servers,
        api_key=options.api_key,
        engine=engine,
        engine_options=engine_options,
        adapter=None if options.lora is None else os.fspath(options.lora),
        image_options=dict(options.mm_processor_kwargs or {}),
    )


def _server_urls(server: str | Sequence[str] | None) -> Sequence[str]:
    if server is None:
        return []
    if isinstance(server, str):
        return [server]
    if not listed("server", server):
        raise InputError("server must be a URL, or a list with at least one")
    return server


def _choose_family(model: ModelChoice, options: ReadingOptions) -> tuple[type[Recipe], Choices, bool]:
    """Gives the family's recipe, the choices for it, and whether the prompt is the user's own."""
    family, folder = _detect_family(model)
    if options.family:
        family = RECIPES[options.family]

    detector = None
    check_task(family, options.task, has_detector=options.layout_model is not None)
    if options.layout_model is not None:
        detector = str(user_path("layout_model", options.layout_model))

    prompt, is_own = _given_prompt(options, family)
    choices = Choices(
        model=model.name or "",
        task=options.task,
        prompt=prompt,
        options=model.image_options,
        layout_model=detector,
        served=bool(model.servers),
        folder=folder,
    )
    return family, choices, is_own


def _detect_family(model: ModelChoice) -> tuple[type[Recipe], Path]:
    """Gives the family's recipe and the checkpoint's folder. For a served model, only its name can tell."""
    name = model.name or ""
    if model.servers:
        return served_recipe(name), Path(os.path.expanduser(name))

    paddle_folder()  # It says what to install if Paddle is missing.
    if model.engine:
        checkpoint = model.engine.checkpoint
    else:
        revision = model.engine_options.get("revision")
        checkpoint = open_checkpoint(name, FAMILIES, weights=False, revision=revision)
    return recipe_of(checkpoint), checkpoint.folder


def _given_prompt(options: ReadingOptions, family: type[Recipe]) -> tuple[str | None, bool]:
    """Gives the prompt, and whether it is the user's own. One from the authors' file of prompts is not."""
    prompt = options.prompt
    is_own = prompt is not None
    if options.prompt_file is not None:
        if prompt is not None:
            raise InputError("give a prompt or a prompt file, not both")
        text = _read_prompt_file(options.prompt_file)
        prompt = family.prompt_in(text)
        is_own = prompt == text
    if prompt is not None and not (isinstance(prompt, str) and prompt.strip()):
        raise InputError(f"the prompt must be text, not {brief(prompt)}")
    return prompt, is_own


def _read_prompt_file(file: Location) -> str:
    try:
        text = read_text(user_path("prompt_file", file))
    except CheckpointError as error:
        raise InputError(str(error)) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _optional_count(name: str, value: object, maximum: int | None = None) -> int | None:
    return None if value is None else whole_number(name, value, 1, maximum)


def _check_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}")
