import fnmatch
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from fastdeploy_vl import CheckpointError
from fastdeploy_vl.checkpoint.hub import fetch_adapter
from fastdeploy_vl.checkpoint.source import open_checkpoint
from tests.support import checkpoint_of

SOURCE = checkpoint_of("deepseek-vl2-mla")
FILES = sorted(path.name for path in SOURCE.iterdir())
SHARDS = fnmatch.filter(FILES, "*.safetensors")
COMMIT = "a" * 40
PICKLED = Path(__file__).parent / "pickled" / "other.bin"


class FakeHub:
    """Serves a fixture into a cache of the real layout, and notes what it sends."""

    def __init__(self, cache):
        self.snapshot = cache / "models--maker--model" / "snapshots" / COMMIT
        self.sent, self.branch = [], "main"

    def snapshot_download(self, repository, revision, allow_patterns, ignore_patterns, tqdm_class):
        if revision not in (self.branch, COMMIT):
            raise LookupError("no such revision")
        names = [name for pattern in allow_patterns for name in fnmatch.filter(FILES, pattern)]
        for name in tqdm_class(names, desc="Fetching files"):
            self.hf_hub_download(repository, name, COMMIT)
        return str(self.snapshot)

    def list_repo_files(self, repository, revision):
        return [*FILES, "pytorch_model.bin", "other/model.safetensors"]

    def hf_hub_download(self, repository, name, revision):
        assert revision == COMMIT
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.snapshot.parents[1] / "refs").mkdir(exist_ok=True)
        (self.snapshot.parents[1] / "refs" / self.branch).write_text(COMMIT)
        if not (self.snapshot / name).exists():
            self.sent.append(name)
            shutil.copy(SOURCE / name, self.snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("snapshot_download", "list_repo_files", "hf_hub_download"):
            patch.setattr(huggingface_hub, name, getattr(fake, name))

        def use_real_client_offline():
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            patch.undo()

        fake.use_real_client_offline = use_real_client_offline
        yield fake


def open_model():
    return open_checkpoint("maker/model", ["deepseek_vl_v2"])


def test_fetches_the_weights_last(hub):
    assert open_model().folder == hub.snapshot
    assert sorted(hub.sent) == FILES
    assert hub.sent[-len(SHARDS) :] == SHARDS


def test_unsupported_model_costs_only_its_config(hub):
    with pytest.raises(CheckpointError, match="unsupported model_type"):
        open_checkpoint("maker/model", ["idefics3"])
    assert hub.sent == ["config.json"]


def test_interrupted_download_is_completed(hub):
    open_model()
    (hub.snapshot / SHARDS[2]).unlink()
    hub.sent.clear()
    open_model()
    assert hub.sent == [SHARDS[2]]


def test_cached_model_draws_no_bars_on_a_terminal(hub, capsys, monkeypatch):
    open_model()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    open_model()
    assert capsys.readouterr().err == ""


def test_cached_model_opens_offline_without_the_client(hub, monkeypatch):
    cached, calls = open_model(), []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    huggingface_hub.snapshot_download = lambda *args, **kwargs: calls.append(args)  # the fixture restores it
    assert open_model() == cached
    assert calls == []


def test_snapshot_that_the_hub_calls_incomplete_opens_if_it_has_the_weights(hub):
    def refuse(*args, **kwargs):
        raise FileNotFoundError("the cached snapshot is incomplete")

    cached = open_model()
    (hub.snapshot / "special_tokens_map.json").unlink()
    huggingface_hub.snapshot_download = refuse  # the fixture restores it
    assert open_model() == cached
    (hub.snapshot / SHARDS[0]).unlink()
    with pytest.raises(CheckpointError, match="cannot be downloaded: the cached snapshot is incomplete"):
        open_model()


def test_unknown_model_offline(hub):
    hub.use_real_client_offline()
    with pytest.raises(CheckpointError, match="maker/model is not a folder here, and cannot be downloaded"):
        open_model()


def test_folder_wins_over_a_hub_id(hub, tmp_path, monkeypatch):
    shutil.copytree(SOURCE, tmp_path / "maker" / "model")
    monkeypatch.chdir(tmp_path)
    assert open_model().folder.samefile(tmp_path / "maker" / "model")
    assert hub.sent == []


def test_fetches_pickled_weights_if_there_are_no_others(hub, monkeypatch):
    def download(repository, name, revision):
        hub.sent.append(name)
        shutil.copy(PICKLED, hub.snapshot / name)

    files = ["pytorch_model.bin", "training_args.bin", "other/model.safetensors"]
    monkeypatch.setattr(sys.modules[__name__], "FILES", ["config.json"])
    huggingface_hub.list_repo_files = lambda repository, revision: files  # the fixture restores both
    huggingface_hub.hf_hub_download = download
    assert list(open_model().tensors) == ["other"]
    open_model()
    assert hub.sent == ["config.json", "pytorch_model.bin"]


@pytest.mark.parametrize(
    "offered", [["adapter_model.bin"], ["adapter_model.bin", "adapter_model.safetensors"]]
)
def test_fetches_an_adapter_once(hub, offered):
    def download(repository, name, revision=None):
        if not (hub.snapshot / name).exists():
            hub.sent.append(name)
            (hub.snapshot / name).touch()
        return str(hub.snapshot / name)

    hub.snapshot.mkdir(parents=True)
    huggingface_hub.list_repo_files = lambda repository, revision: [*offered, "optimizer.pt"]
    huggingface_hub.hf_hub_download = download
    assert fetch_adapter("maker/model") == hub.snapshot
    huggingface_hub.list_repo_files = None  # as if offline
    assert fetch_adapter("maker/model") == hub.snapshot
    assert hub.sent == ["adapter_config.json", offered[-1]]


def test_a_revision_is_fetched_and_then_opens_offline(hub):
    hub.branch = "untied"
    with pytest.raises(CheckpointError, match="at the revision other"):
        open_checkpoint("maker/model", ["deepseek_vl_v2"], revision="other")
    assert open_checkpoint("maker/model", ["deepseek_vl_v2"], revision="untied").tensors
    hub.use_real_client_offline()
    for revision in ("untied", COMMIT):
        assert open_checkpoint("maker/model", ["deepseek_vl_v2"], revision=revision).folder == hub.snapshot
    for revision in (None, "other", "../snapshots", ""):
        with pytest.raises(CheckpointError):
            open_checkpoint("maker/model", ["deepseek_vl_v2"], revision=revision)
