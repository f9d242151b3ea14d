"""Opens the model that a plan names, as late as it can. A run of plain pages never needs it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.pool import Pool
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.options import ReadingPlan


class Model:
    """A model that is fetched and checked when it is first wanted. Its weights load at the first question."""

    def __init__(self, plan: ReadingPlan, stack: contextlib.ExitStack) -> None:
        """Contacts the servers at once, which costs little and finds a wrong address early."""
        self._plan = plan
        self._stack = stack
        self._servers = _contact_servers(plan, stack) if plan.model.servers else None
        self._asker: Asker | None = None
        self._failure: Exception | None = None

    def asker(self) -> Asker:
        """Gives the model with its recipe. The first call may download, and belongs on the main thread."""
        self.raise_if_failed()
        if self._asker is None:
            try:
                self._asker = self._open()
            except Exception as error:
                self._failure = error
                raise
        return self._asker

    def raise_if_failed(self) -> None:
        """Raises the error of opening the model once more. It ends the run, and is no file's fault."""
        if self._failure:
            raise self._failure

    def _open(self) -> Asker:
        plan = self._plan
        recipe = plan.choose_recipe()
        backend = self._servers or _open_engine(plan, self._stack)
        image_options = None
        if isinstance(backend, Embedded):
            image_options = backend.engine.image_options.overridden(plan.model.image_options)

        stop = threading.Event()
        self._stack.callback(stop.set)
        return Asker(backend, recipe.with_image_options(image_options), stop)


@contextlib.contextmanager
def open_model(plan: ReadingPlan) -> Iterator[Model]:
    """Leaving the block ends whatever is still being read."""
    with contextlib.ExitStack() as stack:
        model = Model(plan, stack)
        if not plan.auto:
            model.asker()  # Every page needs it, so its errors come before anything is written.
        yield model


def _open_engine(plan: ReadingPlan, stack: contextlib.ExitStack) -> Embedded:
    import_paddle()  # With a server, it is not needed.
    from fastdeploy_vl.engine.engine import Engine, EngineOptions

    model = plan.model
    engine = model.engine
    if engine is None:
        options: dict[str, Any] = dict(model.engine_options)
        if model.adapter:
            options.setdefault("lora_modules", {model.adapter: model.adapter})
        engine = Engine(str(model.name), EngineOptions(**options), load=False)
        stack.callback(engine.close)

    backend = Embedded(engine, plan.max_tokens, model.adapter)
    stack.callback(backend.close)
    return backend


def _contact_servers(plan: ReadingPlan, stack: contextlib.ExitStack) -> Server | Pool:
    model = plan.model
    served_name = model.adapter or str(model.name)
    is_alone = len(model.servers) == 1
    connected = []

    def connect(url: str) -> Server:
        server = Server(url, served_name, model.api_key, plan.max_tokens, retries=is_alone)
        stack.callback(server.close)
        connected.append(server)
        return server

    backend = connect(model.servers[0]) if is_alone else Pool(model.servers, connect)
    if model.adapter:
        for server in connected:
            server.check_has_adapter()
    return backend
