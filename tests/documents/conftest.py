import pytest

from tests.documents.extracting import Extractor
from tests.documents.replaying import replaying


@pytest.fixture
def extractor(tmp_path):
    with replaying() as server:
        yield Extractor(server, tmp_path)
