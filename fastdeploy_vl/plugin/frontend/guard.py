"""Puts our middleware into FastDeploy's API server, and keeps secrets out of its logs.

FastDeploy has no plugin group for its server, so this runs when the input processor is made.
"""

import logging
import os
import re
import sys
from typing import Any

from fastdeploy import envs
from fastdeploy.utils import api_server_logger, parse_quantization
from starlette.middleware import Middleware

from fastdeploy_vl.checkpoint.identity import model_identity
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.frontend.engine_link import ExchangeFailed
from fastdeploy_vl.plugin.frontend.gate import Gate
from fastdeploy_vl.plugin.installation import SERVER
from fastdeploy_vl.protocol import entrance
from fastdeploy_vl.protocol.callers import (
    ALLOWED_HOSTS_VARIABLE,
    ALLOWED_ORIGINS_VARIABLE,
    HostRule,
    origins_in,
)

# This matches our own keys, and the likes of HF_TOKEN and AWS_SECRET_ACCESS_KEY, which no worker needs.
_SECRET_NAME = re.compile(r"(?!FD_|FLAGS_).*_(TOKEN|SECRET|PASSWORD)|.*_(API|ACCESS|SECRET)_KEY")


def guard_server() -> None:
    """Installs our middleware once, if this process runs FastDeploy's API server."""
    server = _server_module()
    if server is None or any(entry.cls is Gate for entry in server.app.user_middleware):
        return
    hosts = HostRule(
        server.args.host,
        [os.environ.get(ALLOWED_HOSTS_VARIABLE, "")],
        has_key=bool(server.tokens),
        origins=origins_in([os.environ.get(ALLOWED_ORIGINS_VARIABLE, "")]),
    )
    # The first middleware is the outermost.
    server.app.user_middleware.insert(0, Middleware(entrance.Entrance, server.tokens, hosts))
    several_keys = len(server.tokens) > 1
    server.app.user_middleware.append(Middleware(Gate, several_keys, _identity(server.args)))
    server.app.middleware_stack = None  # Starlette then builds it again.
    _forget_secrets()
    _set_up_logs()


def _server_module() -> Any:
    """Gives FastDeploy's server, whether it was imported or run with `python -m`."""
    for module in (sys.modules.get(SERVER), sys.modules["__main__"]):
        spec = getattr(module, "__spec__", None)
        if spec and spec.name == SERVER:
            return module
    return None


def _identity(arguments: Any) -> str:
    """Returns the identity of the model that the server's arguments ask for, with its quantization."""
    quantization = arguments.quantization or {}
    if isinstance(quantization, str):  # A YAML's value has not been parsed as a flag's has.
        quantization = parse_quantization(quantization) or {}
    scheme = quantization.get("quantization") if len(quantization) < 2 else str(quantization)
    return model_identity(open_family(arguments.model).checkpoint, scheme)


def _forget_secrets() -> None:
    """Removes secrets from the environment.

    Paddle's launcher writes the workers' whole environment to its logs, and /config-info shows a part.
    The application has read its key by now, and the workers have not been started.
    """
    for name in list(os.environ):
        if _SECRET_NAME.fullmatch(name):
            del os.environ[name]


def _set_up_logs() -> None:
    entrance.logger.addHandler(logging.StreamHandler())
    entrance.logger.setLevel(logging.INFO)
    entrance.logger.propagate = False
    # Our line for each request takes the place of uvicorn's.
    logging.getLogger("uvicorn.access").addFilter(lambda _record: False)
    # FastDeploy would log an error with a traceback for every client that leaves.
    api_server_logger.addFilter(lambda record: ExchangeFailed.MESSAGE not in record.getMessage())
    if not envs.FD_DEBUG:
        api_server_logger.setLevel(logging.WARNING)  # Its notices hold prompts, replies and API keys.
