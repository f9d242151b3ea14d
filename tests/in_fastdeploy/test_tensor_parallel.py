"""Two processes, over Paddle's gloo backend."""

import os
import pickle
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from fastdeploy_vl.models.registry import open_family
from tests.in_fastdeploy.harness import assert_recorded
from tests.in_fastdeploy.rank import CASES, SPREAD
from tests.support import chat_cases, checkpoint_of

# dots-ocr has biases, and one key head that both ranks need.
FIXTURES = ["smolvlm", "dots-ocr", "deepseek-vl2-mha", "deepseek-vl2-mla", "deepseek-vl2-noaux"]
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two ranks")]
each_fixture = pytest.mark.parametrize("fixture", FIXTURES)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        endpoints = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in (first, second)]
    processes = []
    for rank, endpoint in enumerate(endpoints):
        variables = {
            "PADDLE_DISTRI_BACKEND": "gloo",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "0,1",
            "PADDLE_TRAINERS_NUM": "2",
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_CURRENT_ENDPOINT": endpoint,
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        }
        command = [sys.executable, "-m", "tests.in_fastdeploy.rank", folder / f"{rank}.pickle", *FIXTURES]
        with (folder / f"{rank}.log").open("w") as log:
            processes.append(subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log))
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)  # a rank would wait for ever for one that has failed
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-1800:] for log in folder.glob("*.log"))
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@each_fixture
def test_recorded_tokens_and_logprobs(ranks, fixture):
    for reply, name in zip(ranks[0][fixture]["replies"], CASES, strict=True):
        assert_recorded(reply, chat_cases(fixture)[name])


@pytest.mark.parametrize("fixture", SPREAD)
def test_experts_that_are_spread_over_ranks(ranks, fixture):
    for reply, name in zip(ranks[0]["spread", fixture], CASES, strict=True):
        assert_recorded(reply, chat_cases(fixture)[name])


@each_fixture
def test_each_tile_or_image_is_encoded_by_one_rank(ranks, fixture):
    calls = list(zip(*(rank[fixture]["encoded"] for rank in ranks), strict=True))
    for (count, first), (_, second) in calls:
        assert sorted(first + second) == list(range(count))
    assert any(first and second for (_, first), (_, second) in calls)


@each_fixture
def test_each_rank_holds_its_slice(ranks, fixture):
    """FastDeploy keeps matrices as [in, out]. MLA's kv_b_proj is packed by us: the logprobs check it."""
    family = open_family(checkpoint_of(fixture))
    tensors = family.tensors()

    def part(name, rank):
        whole, kind = tensors[name].read().astype(np.float32).T, name.split(".")[-2]
        single_key_head = kind in ("k_proj", "v_proj") and family.decoder.attention.kv_heads == 1
        if "norm" in kind or kind in ("q_a_proj", "kv_a_proj_with_mqa") or single_key_head:
            return whole
        return np.split(whole, 2, 0 if kind in ("o_proj", "down_proj") else -1)[rank]

    for rank, results in enumerate(ranks):
        parameters = results[fixture]["parameters"]
        for names, found in parameters.items():
            groups = np.reshape(names, (len(found) if found.ndim == 3 else 1, -1))  # one for each expert
            expected = [np.concatenate([part(name, rank) for name in group], -1) for group in groups]
            np.testing.assert_array_equal(found, expected if found.ndim == 3 else expected[0], names[0])
        matrices = {name for name in tensors if name.startswith(f"{family.decoder.prefix}.layers.")}
        matrices = {name for name in matrices if "proj" in name and "kv_b_proj" not in name}
        assert matrices
        assert matrices <= {name for names in parameters for name in names}
