import ast
import collections
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fastdeploy_vl import FastDeployVLError
from fastdeploy_vl.plugin import entry
from fastdeploy_vl.plugin.installation import check_fastdeploy
from fastdeploy_vl.plugin.releases import RELEASES, release_of
from tests.support import checkpoint_of

GROUPS = ["model_register", "input_processor", "model_runner", "token_processor"]
PACKAGE = {"fastdeploy/__init__.py": "raise SystemExit('imported')"}
ENGINE = PACKAGE | {"fastdeploy/model_executor/__init__.py": ""}


def source_with(names):
    """Files that define these names, and nothing else."""
    files = collections.defaultdict(str)
    for module, name in names:
        owner, _, member = name.partition(".")
        if not member:
            line = f"{owner} = None"
        elif owner.islower():
            line = f"{owner} = {{'{member}': None}}"
        elif "(" in member:
            line = f"class {owner}:\n    def {member.replace('(', '(self, ')}: pass"
        else:
            line = f"class {owner}:\n    def __init__(self): self.{member} = None"
        files[f"fastdeploy/{module.replace('.', '/')}.py"] += line + "\n"
    return ENGINE | files


def wheel(version, names=None):
    release = release_of(version)
    files = source_with(names or (release.names() if release else ()))
    return files | {
        "fastdeploy/version.txt": f"fastdeploy GIT COMMIT ID: 0a\nfastdeploy version: {version}\n"
    }


@pytest.fixture
def check(tmp_path):
    """Checks an installation that has only these files."""

    def check(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            check_fastdeploy()

    return check


@pytest.mark.parametrize(
    "files",
    [
        wheel("2.5.0"),
        wheel("2.6.1.dev3"),
        source_with(RELEASES["2.6"].names()) | {"setup.py": 'get("FASTDEPLOY_VERSION", "2.6.0")'},
    ],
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
        (wheel("2.4.0"), "2.4.0 is unsupported"),
        (wheel("2.60.0"), "2.60.0 is unsupported"),
        (ENGINE, "unknown version"),
    ],
)
def test_anything_else_says_what_to_install(files, message, check):
    with pytest.raises(FastDeployVLError, match=f"{message}.*install fastdeploy-gpu 2.5.0"):
        check(files)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("InputBatch.pre_ids", "InputBatch.token_ids_all"),
        (
            "GPUModelRunner._process_mm_features(request_list)",
            "GPUModelRunner._process_mm_features(tasks, n)",
        ),
        ("environment_variables.FD_DEBUG", "environment_variables.FD_VERBOSE"),
        ("RMSNorm", "RmsNorm"),
    ],
)
def test_a_wheel_that_differs_is_refused_by_the_name(name, changed, check):
    names = [(module, changed if each == name else each) for module, each in RELEASES["2.5"].names()]
    with pytest.raises(
        FastDeployVLError, match=rf"2\.5\.0 differs .* in [\w.]+\.{re.escape(name)}: .*39f69125"
    ):
        check(wheel("2.5.0", names))


def names_that_the_plugin_uses():
    """What it imports from FastDeploy, overrides or calls in private, and reads from its tables."""
    trees = [ast.parse(path.read_bytes()) for path in Path(entry.__file__).parent.rglob("*.py")]
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.ImportFrom(module, names) if module.startswith("fastdeploy."):
                yield from (
                    alias.name
                    for alias in names
                    if alias.name not in ("gpu", "sampler", "weight_only", "default_loader_v1")
                )
            case ast.Subscript(ast.Attribute(attr="share_inputs" | "_share_inputs"), ast.Constant(key)):
                yield key
            case ast.Attribute(ast.Name("envs" | "fastdeploy_ops" | "forward_meta" | "weight_only"), name):
                yield name
            case ast.Attribute(owner, name) if re.match("_[a-z]", name) and ast.unparse(owner) != "self":
                yield name


def test_the_list_has_every_name_that_the_plugin_uses():
    names = [name for release in RELEASES.values() for _, name in release.names()]
    listed = {part for name in names for part in name.partition("(")[0].split(".")}
    used = set(names_that_the_plugin_uses())
    assert {"_save_model_output", "max_dec_len", "FD_DEBUG", "FusedMoE"} <= used
    assert used - listed == set()


def test_only_the_list_names_a_release():
    files = [path for path in Path(entry.__file__).parents[1].rglob("*.py") if "plugin" in path.parts]
    naming = {path.name for path in files if re.search(r"""["']2\.[56]""", path.read_text())}
    assert naming == {"releases.py"}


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
        entry.input_processor()(str(checkpoint_of("paddleocr-vl"))).get_mm_max_tokens_per_item(1)
