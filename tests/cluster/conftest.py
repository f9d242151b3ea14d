import os
import socket
import uuid

import pytest

from tests.cluster.services import ACCESS_KEY, SECRET_KEY, RayCluster, Store
from tests.documents.replaying import replaying


@pytest.fixture(scope="session", autouse=True)
def _isolated():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("These tests run only without a network: use make test-cluster.", 2)
    del os.environ["FASTDEPLOY_VL_READ"]
    os.environ.update(
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_ENDPOINT_URL=Store.url,
        AWS_EC2_METADATA_DISABLED="true",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=uuid.uuid4().hex,
        HF_HUB_OFFLINE="1",
        NO_PROXY="127.0.0.1,localhost",
    )


@pytest.fixture(scope="session")
def store(_isolated, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    store.start()
    yield store
    store.kill()


@pytest.fixture
def bucket(store):
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    store.files.mkdir(name)
    yield name
    store.files.rm(name, recursive=True)


@pytest.fixture(scope="session")
def cluster(_isolated):
    cluster = RayCluster()
    yield cluster
    cluster.stop()


@pytest.fixture
def server():
    with replaying() as server:
        yield server
