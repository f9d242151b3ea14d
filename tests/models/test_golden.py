"""The authors' recorded answers, however the engine divides the work."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastdeploy_vl import Predictor
from fastdeploy_vl.core.dtypes import FLOAT16, FLOAT32
from fastdeploy_vl.engine.blocks import BlockManager
from tests.support import (
    SMALL,
    assert_recorded,
    cases_of,
    chat_cases,
    checkpoint_of,
    copy_checkpoint,
    greedy,
    image_parts,
    images_of,
)

REAL = pytest.param("smolvlm-256m", marks=pytest.mark.download)


def load(fixture, **options):
    return Predictor(checkpoint_of(fixture), dtype="float32", device="cpu", **options)


def cheap_cases(fixture):
    """Large views and many tiles are slow, so not every test has every case."""
    slow = {"sheet", "strip", "tiny"} if fixture.startswith("deepseek-ocr") else {"page_default"}
    return [case for name, case in chat_cases(fixture).items() if name not in slow]


def start(predictor, case):
    return predictor.stream(case["messages"], greedy(case), mm_processor_kwargs=case.get("processor_kwargs"))


def reply_of(stream):
    return list(stream)[-1].reply


def check_together(predictor, cases):
    streams = [start(predictor, case) for case in cases]
    for stream, case in zip(streams, cases, strict=True):
        assert_recorded(reply_of(stream), case)


@pytest.mark.parametrize("fixture", [*SMALL, REAL])
def test_alone_and_then_from_the_prefix_cache(fixture):
    with load(fixture) as predictor:
        for case in chat_cases(fixture).values():
            first, second = (reply_of(start(predictor, case)) for _ in range(2))
            assert_recorded(first, case)
            assert_recorded(second, case)
            assert second.num_cached_tokens == (len(case["prompt_token_ids"]) - 1) // 64 * 64
            assert first.text == case.get("text", second.text)


@pytest.mark.parametrize("fixture", [*SMALL, REAL])
def test_batched(fixture):
    with load(fixture, enable_prefix_caching=False) as predictor:
        check_together(predictor, cheap_cases(fixture))


@pytest.mark.parametrize("fixture", [*SMALL, REAL])
def test_chunked_through_images(fixture):
    with load(fixture, max_num_batched_tokens=37) as predictor:
        check_together(predictor, cheap_cases(fixture))


@pytest.mark.parametrize("fixture", [*SMALL, REAL])
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_preempted(fixture, prefix_caching, monkeypatch):
    grow, refused = BlockManager.grow, set()

    def run_out_once(blocks, request, lookahead=0):
        """As if the cache filled up when each request is five tokens into its reply."""
        decoding = request.num_computed == len(request.token_ids) - 1  # and not being admitted again
        if (
            decoding
            and not lookahead
            and request not in refused
            and request.num_computed >= len(request.prompt.token_ids) + 4
        ):
            refused.add(request)
            return False
        return grow(blocks, request, lookahead)

    monkeypatch.setattr(BlockManager, "grow", run_out_once)
    with load(fixture, enable_prefix_caching=prefix_caching) as predictor:
        check_together(predictor, cheap_cases(fixture))
        assert predictor.engine.usage().preemptions >= len(cheap_cases(fixture))


def test_preempted_by_a_cache_that_really_runs_out():
    case = cases_of("smolvlm")["strip"]  # 51 tokens, so each reply grows into a second block
    block_bytes = 2 * 2 * 2 * 64 * 64 * 4
    with load("smolvlm", kv_cache_bytes=3 * block_bytes) as predictor:
        check_together(predictor, [case] * 12)
        assert predictor.engine.usage().preemptions > 0


@pytest.mark.parametrize("fixture", SMALL)
@pytest.mark.parametrize("budget", [2048, 37])
def test_formatted_prompts_from_threads(fixture, budget):
    recorded = cases_of(fixture).values()
    # The second round finds the first in the caches.
    cases = [*(cheap_cases(fixture) if fixture.startswith("deepseek-ocr") else recorded)] * 2
    with load(fixture, max_num_batched_tokens=budget) as predictor, ThreadPoolExecutor(4) as pool:
        replies = pool.map(
            lambda case: predictor.generate(case["prompt"], images_of(case), greedy(case)), cases
        )
        for reply, case in zip(replies, cases, strict=True):
            assert_recorded(reply, case)


@pytest.mark.parametrize("fixture", SMALL)
def test_embeddings_in_place_of_images(fixture):
    cases = cheap_cases(fixture)
    paths = sorted({path for case in cases for path in images_of(case)})
    with load(fixture) as predictor:
        embeddings = dict(zip(paths, pickle.loads(pickle.dumps(predictor.encode_images(paths))), strict=True))
    for part in (part for case in cases for part in image_parts(case)):
        part.update(type="image_embeds", image_embeds=embeddings[part.pop("image_url")["url"]])
    with load(fixture, max_num_batched_tokens=50) as predictor:
        check_together(predictor, cases)


@pytest.mark.parametrize("fixture", [*SMALL, REAL])
def test_the_default_16_bit_cache_stays_close(fixture):
    """This holds unless two experts are nearly tied, as one token of DeepSeek-OCR-2's "portrait" has them."""
    with Predictor(checkpoint_of(fixture), device="cpu") as predictor:
        for case in cheap_cases(fixture)[:2]:
            scores = predictor.score(
                case["messages"], case["token_ids"], mm_processor_kwargs=case.get("processor_kwargs")
            )
            assert scores == pytest.approx([step[0][1] for step in case["logprobs"]], abs=0.02)


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "deepseek-vl", "dots-ocr"])
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_weights_stored_in_other_types(fixture, dtype, tmp_path):
    """float16 holds these bfloat16 weights exactly, but for a few below 1e-5."""
    folder = copy_checkpoint(fixture, tmp_path)
    for shard in folder.glob("*.safetensors"):
        save_file({name: np.array(values.astype(dtype)) for name, values in load_file(shard).items()}, shard)
    with Predictor(folder, dtype="float32", device="cpu") as predictor:
        check_together(predictor, cheap_cases(fixture)[:3])
