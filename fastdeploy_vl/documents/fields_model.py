"""Opens the model that fills in a schema in place of the one that reads the pages."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.models.recipe import Recipe


@dataclass(frozen=True)
class FieldsModelChoice:
    """The model as the user named it. Nothing of the page model's, least of all its key, carries over."""

    name: str | None
    server: str | None
    api_key: str | None = field(repr=False)

    def check(self, *, has_schema: bool) -> None:
        for option, value in (("fields_model", self.name), ("fields_server", self.server)):
            if value is not None and not (isinstance(value, str) and value):
                raise InputError(f"{option} must be text, not {brief(value)}")
        if not isinstance(self.api_key, str | None):
            raise InputError("fields_api_key must be text")
        if self.server and not self.name:
            raise InputError("fields_server needs fields_model, the name that the server has for the model")
        if self.name and not has_schema:
            raise InputError("fields_model needs a schema")


class FieldsModel(NamedTuple):
    """The model, once it is open."""

    asker: Asker
    identity: object  # This JSON changes with anything about the model that may change a reply.


@contextlib.contextmanager
def open_fields_model(choice: FieldsModelChoice) -> Iterator[FieldsModel | None]:
    """Contacts the server, or checks the checkpoint, whose weights load at the first question."""
    if choice.name is None:
        yield None
        return
    with contextlib.ExitStack() as stack:
        backend = _backend_of(choice.name, choice, stack)
        stack.callback(backend.close)
        stop = threading.Event()
        stack.callback(stop.set)
        yield FieldsModel(Asker(backend, Recipe("", {}), stop), backend.identity)


def _backend_of(name: str, choice: FieldsModelChoice, stack: contextlib.ExitStack) -> Server | Embedded:
    if choice.server:
        return Server(choice.server, name, choice.api_key, None)
    import_paddle()
    from fastdeploy_vl.engine.engine import Engine, EngineOptions

    engine = Engine(name, EngineOptions(), load=False)
    stack.callback(engine.close)
    return Embedded(engine, None)
