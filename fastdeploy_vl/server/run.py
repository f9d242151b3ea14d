"""The server's socket and process."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.engine.engine import Engine, EngineOptions
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.protocol import limits
from fastdeploy_vl.protocol.callers import HostRule
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.server.app import create_app
from fastdeploy_vl.server.service import Service

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none reuses one as it closes


def bind(host: str, port: int) -> socket.socket:
    """Not yet listening: a taken port shows before the model loads, and no client waits for that."""
    with contextlib.ExitStack() as on_failure:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {host} port {port}: {error}") from None
        on_failure.pop_all()
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Http(H11Protocol):
    """uvicorn would wait for a request's headers for ever."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(limits.IDLE_SECONDS, transport.close)

    def handle_events(self) -> None:
        earlier = self.cycle
        super().handle_events()
        if self._deadline and self.cycle is not earlier:
            self._deadline = self._deadline.cancel()  # type: ignore[func-returns-value]

    def data_received(self, data: bytes) -> None:
        if not self._deadline and self.cycle.response_complete:
            self._deadline = self.loop.call_later(limits.IDLE_SECONDS, self.transport.close)
        super().data_received(data)


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C it takes no new requests, and ends after the accepted ones."""

    def __init__(self, app: ASGIApp, engine: Engine) -> None:
        options = {"log_level": "warning", "lifespan": "off", "ws": "none", "server_header": False}
        super().__init__(uvicorn.Config(app, http=_Http, timeout_keep_alive=_KEEP_ALIVE_SECONDS, **options))  # type: ignore[arg-type]
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.ensure_future(self._drop_stalled_clients())
        try:
            await super().shutdown(sockets)
        finally:
            dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        """A client that never reads its finished reply would keep the process alive."""
        idle = 0.0
        while idle <= limits.IDLE_SECONDS:
            await asyncio.sleep(0.25)
            idle = 0 if (usage := self._engine.usage()).running or usage.waiting else idle + 0.25
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(
    model: str,
    access: ImageAccess,
    own_limits: limits.ServerLimits,
    options: Mapping[str, Any],
    keys: Sequence[str],
    allowed_hosts: Sequence[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    served_model_name: Sequence[str] = (),
    origins: Sequence[str] = (),
) -> None:
    tuning = EngineOptions(**options)
    names = ServedNames(served_model_name or [model], list(tuning.lora_modules or ()), not served_model_name)
    with bind(host, port) as listener, contextlib.closing(Engine(model, tuning)) as engine:
        hosts = HostRule(
            listener.getsockname()[0], allowed_hosts, has_key=bool(keys), own_name=host, origins=origins
        )
        server = Server(
            create_app(Service(engine, access, own_limits), names, api_keys=keys, hosts=hosts), engine
        )
        _allow_more_connections()
        try:
            listener.listen(2048)
        except OSError as error:  # another server took the port while the model loaded
            raise InputError(f"cannot listen on {url_of(listener)}: {error}") from None
        # uvicorn raises the signal again once it has shut down; this handler makes that a clean exit.
        signal.signal(signal.SIGTERM, server.handle_exit)
        logger.info("Serving on %s", url_of(listener))
        server.run([listener])


def _allow_more_connections() -> None:
    """The usual soft limit of 1,024 files is below the queue's length."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
