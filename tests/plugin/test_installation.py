import importlib.metadata
import subprocess
import sys

import pytest

from fastdeploy_vl import FastDeployVLError
from fastdeploy_vl.plugin import entry
from fastdeploy_vl.plugin.installation import check_fastdeploy
from tests.support import checkpoint_of

GROUPS = ["model_register", "input_processor", "model_runner", "token_processor"]
PACKAGE = {"fastdeploy/__init__.py": "raise SystemExit('imported')"}
ENGINE = PACKAGE | {"fastdeploy/model_executor/__init__.py": ""}


def wheel(version):
    return ENGINE | {
        "fastdeploy/version.txt": f"fastdeploy GIT COMMIT ID: 0a\nfastdeploy version: {version}\n"
    }


@pytest.fixture
def check(tmp_path):
    """Checks an installation that has only these files."""

    def check(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            check_fastdeploy()

    return check


@pytest.mark.parametrize(
    "files",
    [wheel("2.6.0"), wheel("2.6.1.dev3"), ENGINE | {"setup.py": 'get("FASTDEPLOY_VERSION", "2.6.0")'}],
)
def test_the_right_release_passes_without_being_imported(files, check):
    check(files)
    assert "fastdeploy" not in sys.modules


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "not installed"),
        ({"fastdeploy/notes.txt": ""}, "not installed"),
        (PACKAGE, "unrelated project"),
        (wheel("2.5.0"), "2.5.0 is unsupported"),
        (wheel("2.60.0"), "2.60.0 is unsupported"),
        (ENGINE, "unknown version"),
    ],
)
def test_anything_else_says_what_to_install(files, message, check):
    with pytest.raises(FastDeployVLError, match=f"{message}.*install fastdeploy-gpu 2.6"):
        check(files)


def test_entry_points_load_without_fastdeploy_or_paddle():
    targets = [
        importlib.metadata.entry_points(group=f"fastdeploy.{group}_plugins")["fastdeploy_vl"].value
        for group in GROUPS
    ]
    code = (
        "import pkgutil, sys; sys.modules.update(fastdeploy=None, paddle=None); "
        "print(sum(callable(pkgutil.resolve_name(target)) for target in set(sys.argv[1:])))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *targets], text=True) == "4\n"


def test_other_models_are_left_to_fastdeploy():
    with pytest.raises(LookupError):
        entry.input_processor()(str(checkpoint_of("smolvlm")))


def test_paddleocr_vl_is_not_served_if_the_url_rule_cannot_be_set(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTDEPLOY_VL_MEDIA_PATH", str(tmp_path / "missing"))
    monkeypatch.setitem(sys.modules, "fastdeploy", None)
    with pytest.raises(SystemExit, match="fastdeploy_vl: "):
        entry.input_processor()(str(checkpoint_of("paddleocr-vl")))
