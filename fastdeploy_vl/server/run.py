"""Opens the server's socket, and runs uvicorn on it."""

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

# This is longer than clients keep a connection, so that none reuses one just as it closes.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_POLL_SECONDS = 0.25  # During a shutdown the engine is checked for work this often.
_LISTEN_BACKLOG = 2048  # This many connections may wait to be accepted.
_WANTED_OPEN_FILES = 1 << 16


def bind(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound, but does not listen yet.

    A taken port thus shows before the model loads, and no client waits for the loading.
    """
    with contextlib.ExitStack() as on_failure:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
            family, kind, protocol, _, address = ipv4[0] if ipv4 else found[0]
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
    """Closes a connection whose request headers do not arrive in time. uvicorn would wait for ever."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(limits.IDLE_SECONDS, transport.close)

    def handle_events(self) -> None:
        previous_cycle = self.cycle
        super().handle_events()
        # uvicorn begins a new cycle when a request's headers are complete.
        if self._deadline and self.cycle is not previous_cycle:
            self._deadline.cancel()
            self._deadline = None

    def data_received(self, data: bytes) -> None:
        if not self._deadline and self.cycle.response_complete:
            self._deadline = self.loop.call_later(limits.IDLE_SECONDS, self.transport.close)
        super().data_received(data)


class Server(uvicorn.Server):
    """The HTTP server. On SIGTERM or Ctrl-C it takes no new requests, and ends after the accepted ones."""

    def __init__(self, app: ASGIApp, engine: Engine) -> None:
        config = uvicorn.Config(
            app,
            http=_Http,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
        )
        super().__init__(config)
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.ensure_future(self._drop_stalled_clients())
        try:
            await super().shutdown(sockets)
        finally:
            dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        """Drops all connections once the engine has been idle for a while.

        A client that never reads its finished reply would otherwise keep the process alive.
        """
        idle_seconds = 0.0
        while idle_seconds <= limits.IDLE_SECONDS:
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
            usage = self._engine.usage()
            if usage.running or usage.waiting:
                idle_seconds = 0.0
            else:
                idle_seconds += _SHUTDOWN_POLL_SECONDS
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
    """Loads the model, and serves it until a signal ends the server."""
    engine_options = EngineOptions(**options)
    adapters = list(engine_options.lora_modules or ())
    names = ServedNames(served_model_name or [model], adapters, any_name=not served_model_name)
    with bind(host, port) as listener, contextlib.closing(Engine(model, engine_options)) as engine:
        address = listener.getsockname()[0]
        hosts = HostRule(address, allowed_hosts, has_key=bool(keys), own_name=host, origins=origins)
        service = Service(engine, access, own_limits)
        app = create_app(service, names, api_keys=keys, hosts=hosts)
        server = Server(app, engine)
        _allow_more_connections()
        try:
            listener.listen(_LISTEN_BACKLOG)
        except OSError as error:  # Another server took the port while the model loaded.
            raise InputError(f"cannot listen on {url_of(listener)}: {error}") from None
        # uvicorn raises the signal again once it has shut down; this handler makes that a clean exit.
        signal.signal(signal.SIGTERM, server.handle_exit)
        logger.info("Serving on %s", url_of(listener))
        server.run([listener])


def _allow_more_connections() -> None:
    """Raises the soft limit of open files, since the usual 1,024 is below the queue's length."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, _WANTED_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
