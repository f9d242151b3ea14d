"""Checks the options of reading, and chooses the backend and the recipe."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.core.validation import boolean, brief, listed, user_path, whole_number
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.interface import Backend, Embedded
from fastdeploy_vl.documents.backends.pool import Pool
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.sources.opening import page_ranges
from fastdeploy_vl.models.recipe import Choices, Recipe
from fastdeploy_vl.models.registry import FAMILIES, RECIPES, recipe_of, served_recipe

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Predictor

Location: TypeAlias = str | os.PathLike[str]
_PAGES_AT_ONCE = 8  # for each server


@dataclass(frozen=True)
class Reader:
    """A model, and how it is to read."""

    asker: Asker
    ranges: Sequence[tuple[int, float]]
    dpi: int
    batch_size: int
    check: bool = True
    margins: bool = False
    password: str | None = None
    max_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """Those of `parse` and `read_pages`, which docs/documents.md describes."""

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
    check: bool = True
    password: str | None = None
    dpi: int | None = None
    headers_footers: bool = False
    max_tokens: int | None = None
    batch_size: int | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    predictor_options: Mapping[str, Any] | None = None


class ReadingPlan:
    """Making it checks everything that takes no weights and no server."""

    def __init__(self, model: "Location | Predictor", options: ReadingOptions) -> None:
        self._options, server = options, options.server
        self._urls = (
            [] if server is None else [server] if isinstance(server, str) else listed("server", server)
        )
        if server is not None and not self._urls:
            raise InputError("server must be a URL, or a list with at least one")
        self.name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._engine = None if self.name is not None else getattr(model, "engine", None)
        if self.name is None and (self._urls or self._engine is None):
            raise InputError(f"model must be a name, or without a server a Predictor, not {brief(model)}")
        self._tuning = dict(options.predictor_options or {}) | (
            {} if options.revision is None else {"revision": options.revision}
        )
        if self._tuning and (self._urls or self.name is None):
            raise InputError(f"{', '.join(self._tuning)}: only for a model that parse itself loads")
        if not isinstance(options.mm_processor_kwargs, Mapping | None):
            raise InputError(f"mm_processor_kwargs must be a dict, not {brief(options.mm_processor_kwargs)}")
        if not isinstance(options.lora, str | os.PathLike | None) or options.lora == "":
            raise InputError(f"lora must be an adapter's name or folder, not {brief(options.lora)}")
        self.adapter = None if options.lora is None else os.fspath(options.lora)
        if not isinstance(options.password, str | None):
            raise InputError("the password must be text")
        _check_choice("family", options.family, list(RECIPES))
        self._ranges, self._check = page_ranges(options.pages), boolean("check", options.check)
        self._batch_size, self._dpi, self._max_tokens = (
            None if (value := getattr(options, name)) is None else whole_number(name, value, 1, most)
            for name, most in (("batch_size", 1024), ("dpi", 2400), ("max_tokens", None))
        )
        self._recipe = self._chosen_recipe()

    def _chosen_recipe(self) -> Recipe:
        options, name = self._options, self.name or ""
        if self._urls:
            kind, folder = served_recipe(name), Path(os.path.expanduser(name))
        else:
            import_paddle()
            revision = self._tuning.get("revision")
            checkpoint = (
                self._engine.checkpoint
                if self._engine
                else open_checkpoint(name, FAMILIES, weights=False, revision=revision)
            )
            kind, folder = recipe_of(checkpoint), checkpoint.folder
        kind = RECIPES[options.family] if options.family else kind
        check_task(kind, options.task, has_detector=options.layout_model is not None)
        detector = (
            None if options.layout_model is None else str(user_path("layout_model", options.layout_model))
        )
        prompt, overrides = (
            _given_prompt(options.prompt, options.prompt_file, kind),
            dict(options.mm_processor_kwargs or {}),
        )
        return kind.chosen(Choices(name, options.task, prompt, overrides, detector, bool(self._urls), folder))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Reader]:
        """Loads the model or contacts the servers. Leaving ends whatever is still being read."""
        options, stop = self._options, threading.Event()
        with contextlib.ExitStack() as stack:
            backend: Backend
            if self._urls:
                backend, resolved = self._servers(stack), None
            else:
                from fastdeploy_vl.engine.engine import Engine, EngineOptions

                adapters = {"lora_modules": {self.adapter: self.adapter}} if self.adapter else {}
                tuning: dict[str, Any] = adapters | self._tuning
                engine = self._engine or stack.enter_context(
                    contextlib.closing(Engine(str(self.name), EngineOptions(**tuning)))
                )
                backend = stack.enter_context(
                    contextlib.closing(Embedded(engine, self._max_tokens, self.adapter))
                )
                resolved = engine.image_options.overridden(options.mm_processor_kwargs or {})
            stack.callback(stop.set)
            yield Reader(
                Asker(backend, self._recipe.fitted(resolved), stop),
                self._ranges,
                self._dpi or self._recipe.dpi,
                self._batch_size or _PAGES_AT_ONCE * max(len(self._urls), 1),
                self._check,
                options.headers_footers,
                options.password,
                self._max_tokens,
            )

    def _servers(self, stack: contextlib.ExitStack) -> Backend:
        def connect(url: str) -> Server:
            name, alone = self.adapter or str(self.name), len(self._urls) == 1
            return Server(url, name, self._options.api_key, self._max_tokens, patient=alone)

        backend = (
            stack.enter_context(connect(self._urls[0]))
            if len(self._urls) == 1
            else Pool(self._urls, connect, stack)
        )
        for server in (backend.servers if isinstance(backend, Pool) else [backend]) if self.adapter else ():
            server.check_listed()
        return backend


def check_task(kind: type[Recipe], task: str | None, *, has_detector: bool = False) -> None:
    if not kind.tasks and (task is not None or has_detector):
        raise InputError(f"the family {kind.name} has no tasks and no layout model; is --family needed?")
    _check_choice("task", task, kind.tasks)


def _given_prompt(prompt: str | None, file: Location | None, recipe: type[Recipe]) -> str | None:
    if file is not None:
        if prompt is not None:
            raise InputError("give a prompt or a prompt file, not both")
        try:
            text = read_text(user_path("prompt_file", file))
        except CheckpointError as error:
            raise InputError(str(error)) from None
        prompt = recipe.prompt_in(text.replace("\r\n", "\n").replace("\r", "\n"))
    if prompt is not None and not (isinstance(prompt, str) and prompt.strip()):
        raise InputError(f"the prompt must be text, not {brief(prompt)}")
    return prompt


def _check_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}")
