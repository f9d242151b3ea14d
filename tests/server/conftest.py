import contextlib

import pytest

from tests.server.serving import serving


@pytest.fixture(scope="session")
def served():
    """The small SmolVLM with every default. Tests leave it as they found it."""
    with serving() as server:
        yield server


@pytest.fixture
def serve():
    """Starts servers that last for one test; it takes the arguments of `serving`."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(serving(*arguments, **options))
