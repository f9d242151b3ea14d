"""Connects to a Ray cluster, or starts one that only this user on this machine can use."""

import contextlib
import importlib
import logging
import os
import secrets
import socket
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.validation import brief

_CONTACT_SECONDS = 10
_OBJECT_STORE_BYTES = 128 << 20  # Only lists of files pass through it. Ray would take a third of the memory.


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yields the `ray` module, connected to `local`, `auto` or HOST:PORT."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {}
    if address == "local":
        variables |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        options = {
            "num_cpus": host.usable_cores(),
            "include_dashboard": False,
            "object_store_memory": _OBJECT_STORE_BYTES,
        }
    elif address != "auto":
        _check_reachable(address)

    with _environment(variables):
        ray = import_ray()
        if ray.is_initialized():
            raise InputError("this process is connected to Ray already: call ray.shutdown() first")
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise FastDeployVLError(f"cannot connect to Ray at {address}: {error}") from None
        try:
            yield ray
        finally:
            ray.shutdown()


def import_ray() -> Any:
    """Imports it late, since it is optional and reads the environment as it is imported."""
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise InputError("--ray needs another package: pip install 'fastdeploy-vl[ray]'") from None


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        port = parts.port
    except ValueError:
        port = None
    if not port:
        raise InputError(f"ray must be local, auto or HOST:PORT, not {brief(address)}")
    try:
        socket.create_connection((parts.hostname, port), _CONTACT_SECONDS).close()
    except OSError as error:
        raise FastDeployVLError(f"cannot connect to Ray at {address}: {error.strerror or error}") from None


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
