"""`convert`, and what `doctor` and `serve` make of its folders."""

import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fastdeploy_vl import CheckpointError, convert
from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.cli import doctor
from fastdeploy_vl.cli.main import app
from tests.support import checkpoint_of

SOURCE = checkpoint_of("dots-ocr-heads")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def served(*arguments):
    words = shlex.split(run("serve", *arguments, "--dry-run").stdout)
    return Path(words[words.index("--model") + 1])


def test_doctor_names_each_damaged_file(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_check_kernels", lambda list_all: True)
    assert f"MB to {tmp_path}" in run("convert", SOURCE, tmp_path, "--quantization", "wint4").stdout
    healthy = run("doctor", tmp_path)
    assert healthy.exit_code == 0
    assert "checksums: ok\nmodel: ok" in healthy.stdout

    weights = bytearray((tmp_path / "model.safetensors").read_bytes())
    weights[-1000] ^= 1
    (tmp_path / "model.safetensors").write_bytes(weights)
    (tmp_path / "config.json").write_text("{")
    (tmp_path / "merges.txt").unlink()
    damaged = run("doctor", tmp_path)
    assert damaged.exit_code == 1
    for fault in ("model.safetensors has changed", "config.json has changed", "merges.txt is missing"):
        assert fault in damaged.stdout

    run("convert", SOURCE, tmp_path, "--overwrite")
    assert run("doctor", tmp_path).exit_code == 0
    (tmp_path / "checksums.json").unlink()
    assert "checksums.json is missing" in run("doctor", tmp_path).stdout


def test_fastdeploy_serves_a_converted_folder_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", str(tmp_path / "cache"))
    folder = convert(SOURCE, tmp_path / "out")
    assert served(folder) == folder
    prepared = served(folder, "--dtype", "float16")
    config = read_json(prepared / "config.json")
    assert (config["dtype"], config["fastdeploy_vl"]["format_version"]) == ("float16", 2)
    assert doctor._check_files(str(prepared), None)


@pytest.mark.parametrize(
    ("fixture", "scheme", "advice"),
    [
        ("paddleocr-vl", None, "give it the original checkpoint"),
        ("paddleocr-vl", "wint8", "runs PaddleOCR-VL itself"),
        ("dots-ocr-heads", "wint4", "itself with --quantization wint4"),
    ],
)
def test_folders_that_fastdeploy_cannot_read(fixture, scheme, advice, tmp_path):
    with pytest.raises(CheckpointError, match=advice):
        served(convert(checkpoint_of(fixture), tmp_path, quantization=scheme), "--engine", "fastdeploy")
