"""One line for whatever spoils a page or a file."""

import logging

from fastdeploy_vl.core.errors import FastDeployVLError

logger = logging.getLogger(__name__)


def explain(error: Exception) -> str:
    if isinstance(error, FastDeployVLError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f" ({error.filename})" if error.filename else "")
    logger.debug("a page failed", exc_info=error)
    return f"{type(error).__name__}: {error}"
