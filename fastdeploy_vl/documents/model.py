"""Opens the model that a plan names: it loads the weights, or contacts the servers."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.backends.embedded import Embedded
from fastdeploy_vl.documents.backends.interface import Backend
from fastdeploy_vl.documents.backends.pool import Pool
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.options import ReadingPlan


@contextlib.contextmanager
def open_model(plan: ReadingPlan) -> Iterator[Asker]:
    """Gives the model with its recipe. Leaving the block ends whatever is still being read."""
    with contextlib.ExitStack() as stack:
        backend: Backend
        if plan.model.servers:
            backend = _contact_servers(plan, stack)
            recipe = plan.recipe.fitted(None)
        else:
            backend = _open_engine(plan, stack)
            image_options = backend.engine.image_options.overridden(plan.model.image_options)
            recipe = plan.recipe.fitted(image_options)

        stop = threading.Event()
        stack.callback(stop.set)
        yield Asker(backend, recipe, stop)


def _open_engine(plan: ReadingPlan, stack: contextlib.ExitStack) -> Embedded:
    from fastdeploy_vl.engine.engine import Engine, EngineOptions  # With a server, Paddle is not needed.

    model = plan.model
    engine = model.engine
    if engine is None:
        options: dict[str, Any] = dict(model.engine_options)
        if model.adapter:
            options.setdefault("lora_modules", {model.adapter: model.adapter})
        engine = Engine(str(model.name), EngineOptions(**options))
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
