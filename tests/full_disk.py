"""Stands in for a full disk."""

import contextlib
import os
import resource
import sys
from unittest import mock


@contextlib.contextmanager
def file_size_limit(max_bytes):
    """Makes writes past this size fail, here and in child processes. Python ignores the signal for it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, before[1]))
    try:
        # Some versions of Python would leave a cut .pyc file behind, which breaks later imports.
        with (
            mock.patch.object(sys, "dont_write_bytecode", True),
            mock.patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="1"),
        ):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
