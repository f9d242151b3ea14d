"""Finds Paddle, and imports it only when asked: that takes seconds."""

import contextlib
import ctypes
import functools
import gc
import importlib.metadata
import importlib.util
import logging
import os
import re
import signal
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from fastdeploy_vl.core.errors import FastDeployVLError

logger = logging.getLogger(__name__)

TESTED_PADDLE = "3.3.1"  # The kernels compile against its headers, and some private functions are called.
_OLDEST_PADDLE = (3, 3)
_BUILT_FROM_SOURCE = (0, 0)  # Such builds call themselves 0.0.0.
_HOW_TO_INSTALL = (
    f"install the `cpu` extra (pip install paddlepaddle=={TESTED_PADDLE}), or "
    f"paddlepaddle-gpu=={TESTED_PADDLE} from Paddle's own index "
    "(https://www.paddlepaddle.org.cn/install/quick)"
)


def paddle_folder() -> Path:
    """Returns the folder in which Paddle is installed, without importing it."""
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise FastDeployVLError(f"PaddlePaddle is not installed: {_HOW_TO_INSTALL}")
    return Path(spec.origin).parent


@functools.cache
def check_paddle_version() -> None:
    """Refuses a Paddle that is too old, and warns once about any other that is not the tested one."""
    for name in ("paddlepaddle", "paddlepaddle-gpu"):
        versions = {distribution.version for distribution in importlib.metadata.distributions(name=name)}
        for version in versions:
            release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
            if _BUILT_FROM_SOURCE < release < _OLDEST_PADDLE:
                raise FastDeployVLError(f"{name} {version} is too old: {_HOW_TO_INSTALL}")
            without_build = re.split(r"\+|\.post", version)[0]
            if without_build != TESTED_PADDLE:
                logger.warning("%s %s is untested. If anything fails, %s", name, version, _HOW_TO_INSTALL)


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would scan a growing number of lasting objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release_free_memory() -> None:
    """Returns the heap's unused pages to the system, where the C library can."""
    trim = getattr(ctypes.pythonapi, "malloc_trim", None)
    if trim:
        trim(ctypes.c_size_t(0))


@collection_paused()
def import_paddle() -> None:
    """Imports Paddle without its noise and its changes to global settings, or says what to install."""
    paddle_folder()
    check_paddle_version()
    threads = os.environ.pop("OMP_NUM_THREADS", None)  # Paddle warns about it, or sets it to 1.
    level = logging.root.level
    handlers = list(logging.root.handlers)
    on_termination = signal.getsignal(signal.SIGTERM)  # Paddle's handler prints a crash report.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")
            importlib.import_module("paddle")
    finally:
        if on_termination is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)
        logging.root.setLevel(level)
        logging.root.handlers[:] = handlers
        os.environ.pop("OMP_NUM_THREADS", None)
        if threads is not None:
            os.environ["OMP_NUM_THREADS"] = threads
