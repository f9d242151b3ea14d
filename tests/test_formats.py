"""What earlier releases stored still opens, and means the same."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from paddle import inference

from fastdeploy_vl import ImageEmbedding, InputError, Predictor, SamplingParams, encoder_inputs, parse
from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.documents.backends.listing import Listing
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.engine.engine import Engine
from tests.support import IMAGES, ask, assert_recorded, cases_of, checkpoint_of, edit_json, greedy

FORMATS = Path(__file__).parent / "formats"
REPLIES = json.loads((FORMATS / "replies.json").read_text())


@pytest.mark.parametrize("name", REPLIES)
def test_a_kept_folder_gives_its_recorded_reply(name):
    assert checksums.verify(FORMATS / name) == []
    with Predictor(FORMATS / name, dtype="float32", device="cpu") as predictor:
        reply = predictor.chat(ask("What is it?", IMAGES / "tiny.png"), greedy(REPLIES[name]))
    assert_recorded(reply, REPLIES[name])


@pytest.fixture(scope="module")
def plain():
    """The model that made the other samples."""
    with Predictor(FORMATS / "v2-plain", dtype="float32", device="cpu") as predictor:
        yield predictor


def test_a_prepared_folder(tmp_path):
    fixture = "deepseek-vl2-mla"
    shutil.copy(FORMATS / "prepared-v1" / "config.json", tmp_path)
    for path in checkpoint_of(fixture).iterdir():
        if path.name != "config.json":
            (tmp_path / path.name).symlink_to(path)
    case = cases_of(fixture)["tiny"]
    with Predictor(tmp_path, dtype="float32", device="cpu") as predictor:
        assert_recorded(predictor.chat(case["messages"], greedy(case)), case)


def test_an_exported_encoder(plain):
    folder, image = FORMATS / "export-v1", IMAGES / "landscape.png"
    assert checksums.verify(folder) == []
    graph = inference.create_predictor(
        inference.Config(f"{folder}/encoder.json", f"{folder}/encoder.pdiparams")
    )
    for name, array in encoder_inputs(folder, [image])[0].items():
        graph.get_input_handle(name).copy_from_cpu(array)
    graph.run()
    features = graph.get_output_handle("features").copy_to_cpu()
    np.testing.assert_allclose(features, plain.encode_images([image])[0].features, rtol=0, atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("count", [1, 3], ids=["by itself", "among many"])
def test_a_pickled_embedding(plain, version, count):
    embedding = pickle.loads((FORMATS / f"embedding-v{version}.pickle").read_bytes())
    params = SamplingParams(max_tokens=4, logprobs=0)
    found, expected = (
        plain.chat(ask("?", *[one] * count), params) for one in (embedding, IMAGES / "landscape.png")
    )
    assert (found.prompt_token_ids, found.token_ids) == (expected.prompt_token_ids, expected.token_ids)
    assert found.token_logprobs == pytest.approx(expected.token_logprobs, abs=5e-4)
    with (
        Predictor(checkpoint_of("deepseek-vl2-mla")) as other,
        pytest.raises(InputError, match="another model"),
    ):
        other.chat(ask("?", embedding))


def copied_job(sample, folder, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / sample, folder / "job"))
    owner = Path("out/.fastdeploy-vl/scan/owner.json")
    edit_json(owner, lambda record: record.update(source=str(Path("scan.tiff").resolve())))


def assert_unchanged(document, sample):
    assert (document.errors, document.pages, document.markdown.name) == ([], [1, 2], "scan.md")
    assert document.markdown.read_bytes() == (FORMATS / sample / document.markdown).read_bytes()
    # The samples do not say who read their pages. That is all that their JSON gains.
    stored = (FORMATS / sample / document.json).read_bytes()
    assert document.json.read_bytes() == stored.replace(b'"problems": ', b'"read_by": "model", "problems": ')


def test_parse_results_resume_without_reading_a_page(plain, tmp_path, monkeypatch):
    copied_job("parsed-v1", tmp_path, monkeypatch)
    monkeypatch.delattr(Engine, "submit")
    assert_unchanged(*parse(plain, "scan.tiff", "out", max_tokens=6), "parsed-v1")
    monkeypatch.delattr(Engine, "score")  # they have the new key now
    assert_unchanged(*parse(plain, "scan.tiff", "out", max_tokens=6), "parsed-v1")


@pytest.mark.parametrize("sample", ["parsed-v1-dots", "parsed-v2"])
def test_a_servers_parse_results_resume(sample, tmp_path, monkeypatch):
    copied_job(sample, tmp_path, monkeypatch)
    cards = b'{"data": [{"id": "dots.ocr", "root": "makers/dots.ocr"}]}'
    monkeypatch.setattr(Server, "_list_models", lambda server: Listing(cards, server.model))
    monkeypatch.delattr(Server, "stream")
    assert_unchanged(
        *parse("dots.ocr", "scan.tiff", "out", server="http://127.0.0.1:8000", prompt="Go."), sample
    )
    assert Path("out/scan_files/page-2-1.png").exists()


@pytest.mark.parametrize("count", [1, 3], ids=["by itself", "among many"])
def test_a_saved_embedding(plain, count):
    embedding, params = (
        ImageEmbedding.load(FORMATS / "embedding-v1.safetensors"),
        SamplingParams(max_tokens=4, logprobs=0),
    )
    found, expected = (
        plain.chat(ask("?", *[one] * count), params) for one in (embedding, IMAGES / "landscape.png")
    )
    assert found.token_logprobs == pytest.approx(expected.token_logprobs, abs=5e-4)
