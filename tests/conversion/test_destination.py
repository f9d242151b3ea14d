"""The output appears whole or not at all, and nothing else is destroyed."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fastdeploy_vl import CheckpointError, FastDeployVLError, InputError, convert, export_encoder
from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.conversion.destination import Destination
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import prepare_folder
from tests.full_disk import file_size_limit
from tests.support import checkpoint_of

SOURCE, OTHER = checkpoint_of("dots-ocr-heads"), checkpoint_of("smolvlm")
KILLED_AFTER_THE_WEIGHTS = """
import os, runpy, signal
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
runpy.run_path("tools/convert_hf.py", run_name="__main__")
"""


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def earlier(tmp_path):
    return convert(OTHER, tmp_path / "out")


def test_new_parents_empty_folders_and_links(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    assert convert(SOURCE, tmp_path / "link") == tmp_path / "empty"
    assert (
        checksums.verify(convert(SOURCE, tmp_path / "a" / "b")) == checksums.verify(tmp_path / "link") == []
    )


def test_overwriting_must_be_asked_for(earlier, tmp_path):
    before = tree(tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        convert(SOURCE, earlier)
    assert tree(tmp_path) == before
    convert(SOURCE, earlier, overwrite=True)
    assert open_family(earlier).checkpoint.config["model_type"] == "dots_ocr"
    assert not (earlier / "added_tokens.json").exists()
    assert list(tmp_path.iterdir()) == [earlier]


@pytest.mark.parametrize(
    ("output", "cause"),
    [("out", "such as notes.txt"), (".", "such as out"), ("out/notes.txt", "not a folder")],
)
def test_other_files_are_never_overwritten(output, cause, earlier, tmp_path):
    (earlier / "notes.txt").write_text("mine")
    before = tree(tmp_path)
    with pytest.raises(InputError, match=cause):
        convert(SOURCE, tmp_path / output, overwrite=True)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_export_never_replaces_a_conversion(overwrite, earlier, tmp_path):
    before = tree(tmp_path)
    with pytest.raises(InputError, match="earlier conversion, which no export replaces"):
        export_encoder(SOURCE, earlier, overwrite=overwrite)
    assert tree(tmp_path) == before


def test_the_source_is_never_overwritten(earlier, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", str(tmp_path / "cache"))
    for source in (earlier, prepare_folder(open_family(earlier))):
        with pytest.raises(InputError, match="holds the source"):
            convert(source, earlier, overwrite=True)


@pytest.mark.parametrize("output", ["", None, "a\0", "x" * 300, ".", f"{__file__}/out"], ids=range(6))
def test_an_unusable_output(output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FastDeployVLError, match=r"must be a path|cannot write|current folder"):
        convert(SOURCE, output)
    assert tree(tmp_path) == {}


def test_free_disk_is_checked_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    with pytest.raises(FastDeployVLError, match="needs 2 MB of disk; 1 MB are free"):
        convert(SOURCE, tmp_path / "out")
    assert tree(tmp_path) == {}


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), FastDeployVLError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
@pytest.mark.parametrize("step", ["writing", "renaming"])
def test_a_failure_keeps_the_earlier_result(step, error, raised, earlier, tmp_path, monkeypatch):
    before, rename = tree(tmp_path), Path.rename

    def fail(*_):
        raise error

    if step == "writing":
        monkeypatch.setattr(os, "fsync", fail)
    else:
        monkeypatch.setattr(
            Path, "rename", lambda path, to: (fail if path.name == "new" else rename)(path, to)
        )
    with pytest.raises(raised):
        convert(SOURCE, earlier, overwrite=True)
    assert tree(tmp_path) == before


def test_a_kill_leaves_no_model_and_the_next_run_cleans_up(tmp_path):
    command = [sys.executable, "-c", KILLED_AFTER_THE_WEIGHTS, SOURCE, tmp_path / "out"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    [weights] = tmp_path.rglob("*.safetensors")
    for folder in (tmp_path / "out", weights.parent):
        with pytest.raises(CheckpointError):
            open_family(folder)
    assert [convert(SOURCE, tmp_path / "out")] == list(tmp_path.iterdir())


def test_a_kill_between_the_renames_loses_nothing(earlier, tmp_path):
    before = tree(tmp_path)
    (tmp_path / ".out.partial").mkdir()
    earlier.rename(tmp_path / ".out.partial" / "old")
    with pytest.raises(InputError, match="--overwrite"):
        convert(SOURCE, earlier)
    assert tree(tmp_path) == before


def test_one_conversion_at_a_time(tmp_path):
    with Destination(tmp_path / "out", "conversion", overwrite=False).draft(0) as draft:
        (draft / "file").touch()
        with pytest.raises(FastDeployVLError, match="another process is writing"):
            convert(SOURCE, tmp_path / "out")
    assert list(tree(tmp_path / "out")) == [tmp_path / "out" / "file"]


def test_files_that_appear_meanwhile_survive(earlier):
    destination = Destination(earlier, "conversion", overwrite=True)
    with pytest.raises(InputError, match="such as notes"), destination.draft(0):
        (earlier / "notes").touch()
    assert (earlier / "notes").exists()


@pytest.mark.parametrize(
    ("write", "fixture", "cut_file"),
    [
        (convert, "smolvlm", "model.safetensors"),
        (export_encoder, "smolvlm", "encoder.pdiparams"),
        (export_encoder, None, "encoder.json"),  # The kept sample's graph is larger than its weights.
    ],
)
def test_a_disk_that_fills_up_while_writing_keeps_the_earlier_result(write, fixture, cut_file, tmp_path):
    source = checkpoint_of(fixture) if fixture else Path(__file__).parents[1] / "formats" / "v2-plain"
    folder = write(source, tmp_path / "out")
    before = tree(tmp_path)
    room = (folder / cut_file).stat().st_size - 1
    with (
        file_size_limit(room),
        pytest.raises(FastDeployVLError, match=r"cannot write .*(too large|full disk)"),
    ):
        write(source, folder, overwrite=True)
    assert tree(tmp_path) == before
