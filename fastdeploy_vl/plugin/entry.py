"""Defines the targets of the entry points through which FastDeploy loads the plugin.

FastDeploy swallows whatever a plugin raises while it loads, and carries on with its own classes. So
these import none of it until they are called with a model, and they leave other models to FastDeploy.
"""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

from fastdeploy_vl.plugin.installation import check_fastdeploy

logger = logging.getLogger(__name__)


class _FailedProcessor:
    """Ends the process at its first use.

    FastDeploy would catch even a SystemExit from the constructor, and take a processor of its own, which
    opens any file or URL that a client names.
    """

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattr__(self, _name: str) -> NoReturn:
        raise SystemExit(f"fastdeploy_vl: {self._error}") from self._error


def register_models() -> None:
    from fastdeploy_vl.plugin.worker.model import register

    register()


def input_processor() -> Callable[..., Any]:
    """Returns the function that FastDeploy calls in place of its input processor's class."""

    def create(model_name_or_path: str, **options: Any) -> Any:
        from fastdeploy_vl.plugin.folder import SERVED_ARCHITECTURES, architecture_of

        if architecture_of(model_name_or_path) not in SERVED_ARCHITECTURES:
            # FastDeploy catches this, and uses a processor of its own.
            raise LookupError("the model is not one of fastdeploy_vl's")
        try:
            check_fastdeploy()
            from fastdeploy_vl.plugin.frontend.guard import guard_server
            from fastdeploy_vl.plugin.frontend.processor import InputProcessor

            guard_server()
            return InputProcessor(model_name_or_path, **options)
        except Exception as error:
            logger.exception("The input processor of fastdeploy_vl failed")
            return _FailedProcessor(error)

    return create


def model_runner() -> Callable[..., Any]:
    """Returns the function that FastDeploy calls in place of its model runner's class."""

    def create(fd_config: Any, **options: Any) -> Any:
        from fastdeploy.worker.gpu_model_runner import GPUModelRunner

        from fastdeploy_vl.plugin.folder import NATIVE_ARCHITECTURE, SERVED_ARCHITECTURES

        architecture = fd_config.model_config.architectures[0]
        if architecture not in SERVED_ARCHITECTURES:
            return GPUModelRunner(fd_config=fd_config, **options)
        check_fastdeploy()
        from fastdeploy_vl.plugin.worker.model_setup import set_up
        from fastdeploy_vl.plugin.worker.paddleocr_vl import PaddleOcrVlRunner
        from fastdeploy_vl.plugin.worker.runner import OwnModelRunner

        setup = set_up(fd_config)
        runner_class = PaddleOcrVlRunner if architecture == NATIVE_ARCHITECTURE else OwnModelRunner
        return runner_class(setup, fd_config=fd_config, **options)

    return create


def token_processor() -> type:
    from fastdeploy_vl.plugin.scheduler.tokens import TokenCollector

    return TokenCollector
