"""Puts whatever spoils a page or a file into words."""

import logging

from fastdeploy_vl.core.errors import FastDeployVLError

logger = logging.getLogger(__name__)


def explain(error: Exception) -> str:
    """Gives one line for the user. The traceback of an unexpected error goes to the debug log."""
    if isinstance(error, FastDeployVLError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        if error.filename:
            return f"{error.strerror} ({error.filename})"
        return error.strerror
    logger.debug("a page failed", exc_info=error)
    return f"{type(error).__name__}: {error}"
