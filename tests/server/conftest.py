import contextlib

import pytest

from fastdeploy_vl.engine.tasks import Generation
from tests.server.serving import Gate, serving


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


@pytest.fixture(scope="session")
def ocr():
    """Like `served`, on the fixture whose images cost least."""
    with serving("dots-ocr") as server:
        yield server


@pytest.fixture(scope="module")
def server():
    """The small DeepSeek-VL2, for the tests of /v1/documents."""
    with serving("deepseek-vl2-mha") as served:
        yield served


@pytest.fixture
def sampling(monkeypatch):
    """Stops every engine before it samples a token."""
    with Gate() as gate:
        monkeypatch.setattr(Generation, "accept", gate.before(Generation.accept))
        yield gate
