"""A model's identity, and whose embeddings it accepts."""

import hashlib
import os
import pickle
import shutil
import time

import pytest

from fastdeploy_vl import InputError, Predictor, SamplingParams, convert
from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.checkpoint.identity import model_identity
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import prepare_folder
from tests.support import IMAGES, ask, checkpoint_of, copy_checkpoint, edit_json

TOWER_MATRIX = "model.vision_model.encoder.layers.1.self_attn.v_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return copy_checkpoint("smolvlm", tmp_path)


@pytest.fixture
def hashed(monkeypatch):
    """The names of the weights' files that were hashed."""
    names, digest_of = [], checksums.digest_of

    def counting(path, *rest):
        names.extend([path.name] * (path.suffix == ".safetensors"))
        return digest_of(path, *rest)

    monkeypatch.setattr(checksums, "digest_of", counting)
    return names


def identity(folder, quantization=None):
    return model_identity(open_family(folder).checkpoint, quantization)


def tune(folder, name, *, keep_times=False):
    """Changes one bit of one weight."""
    tensor = list_tensors(folder)[name]
    before = tensor.path.stat()
    time.sleep(0.02)  # file times are coarse
    with tensor.path.open("r+b") as file:
        file.seek(tensor.offset + 40)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    if keep_times:
        os.utime(tensor.path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_it_follows_the_content_and_not_the_place(folder):
    seen = [identity(folder), identity(folder, "wint8")]
    assert seen[0] == identity(checkpoint_of("smolvlm")) == identity(prepare_folder(open_family(folder)))
    for name in (TOWER_MATRIX, "model.text_model.layers.1.mlp.up_proj.weight", "lm_head.weight"):
        tune(folder, name, keep_times=True)
        seen.append(identity(folder))
    edit_json(folder / "config.json", lambda config: config["text_config"].update(rope_theta=5))
    seen.append(identity(folder))
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(image_std=[1, 1, 1]))
    assert len({*seen, identity(folder)}) == len(seen) + 1


def test_the_second_start_hashes_no_weight(folder, hashed, monkeypatch):
    reads, read, starts = [], StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda tensor: reads.append(tensor.name) or read(tensor))
    for _ in range(2):
        with Predictor(folder) as predictor:
            starts.append((predictor.engine.identity(), len(hashed), reads.count(TOWER_MATRIX)))
    assert starts == [(identity(folder), 1, 2), (identity(folder), 1, 3)]


def test_a_damaged_or_unwritable_cache_changes_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", str(tmp_path / "cache"))
    expected = identity(folder)
    [record] = (tmp_path / "cache" / "digests").iterdir()
    for content in (record.read_bytes()[:-9], b"\xff"):
        record.write_bytes(content)
        assert identity(folder) == expected
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", str(record))
    assert identity(folder) == expected


def in_the_hubs_layout(folder, tmp_path):
    weights = folder / "model.safetensors"
    (blobs := tmp_path / "blobs").mkdir()
    weights.symlink_to(weights.rename(blobs / hashlib.sha256(weights.read_bytes()).hexdigest()))
    return folder


def converted(folder, tmp_path):
    return convert(folder, tmp_path / "converted")


def test_checksums_that_were_copied_last_do_not_vouch_for_changed_weights(folder, tmp_path):
    before = identity(output := converted(folder, tmp_path))
    tune(copy := shutil.copytree(output, tmp_path / "copy"), TOWER_MATRIX)
    time.sleep(0.02)
    os.utime(copy / checksums.CHECKSUMS)
    assert identity(copy) != before


@pytest.mark.parametrize("stored", [in_the_hubs_layout, converted])
def test_held_digests_are_taken_until_their_file_changes(folder, tmp_path, hashed, stored):
    folder = stored(folder, tmp_path)
    before = identity(folder)
    assert hashed == []
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(checksums.CHECKSUMS))
    assert (identity(copy), len(hashed)) == (before, 1)
    tune(folder, TOWER_MATRIX)
    assert identity(folder) != before


def test_an_embedding_goes_to_the_same_tower_however_it_is_stored(folder, tmp_path):
    with Predictor(folder) as predictor:
        [embedding] = pickle.loads(pickle.dumps(predictor.encode_images([IMAGES / "tiny.png"])))
    short = SamplingParams(max_tokens=2, logprobs=2)
    with Predictor(convert(folder, tmp_path / "converted", quantization="wint4")) as other:
        replies = [other.chat(ask("?", image), short).logprobs for image in (embedding, IMAGES / "tiny.png")]
    assert replies[0] == replies[1]


@pytest.mark.parametrize("name", [TOWER_MATRIX, "model.connector.modality_projection.proj.weight"])
def test_a_tuned_tower_or_projector_refuses_the_base_s_embedding(folder, name):
    with Predictor(folder) as base:
        [embedding] = base.encode_images([IMAGES / "tiny.png"])
    tune(folder, name)
    with Predictor(folder) as tuned, pytest.raises(InputError, match="another model"):
        tuned.chat(ask("?", embedding))
