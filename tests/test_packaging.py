import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from fastdeploy_vl import Predictor, SamplingParams
from tests.support import IMAGES, ask, checkpoint_of

ROOT = Path(__file__).parents[1]


@pytest.mark.download
def test_wheel_built_from_the_sdist_runs_outside_the_checkout(tmp_path):
    def run(*command, **variables):
        environment = os.environ | variables
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    # A copy, since setuptools writes into the tree and trusts the file lists of earlier builds.
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist", "*.safetensors")
    shutil.copytree(ROOT, tmp_path / "tree", ignore=ignored)
    run(sys.executable, "-m", "build", "--outdir", "dist", "tree")  # the sdist, then the wheel from it
    [sdist], [wheel] = tmp_path.glob("dist/*.tar.gz"), tmp_path.glob("dist/*.whl")
    with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
        assert [name for name in tar.getnames() + archive.namelist() if "golden" in name] == []
        shipped = set(archive.namelist())
    sources = [
        path.relative_to(ROOT / "custom_ops") for path in ROOT.glob("custom_ops/**/*") if path.is_file()
    ]
    assert {"fastdeploy_vl/py.typed", *(f"fastdeploy_vl/ops/sources/{path}" for path in sources)} <= shipped
    assert {f"fastdeploy_vl/plugin/configs/{path.name}" for path in ROOT.glob("configs/*")} <= shipped
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("fastdeploy_vl/server/static/*")} <= shipped

    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    code = (
        "from fastdeploy_vl.ops import native; "
        "print(native.builder.source_folder(), native.library() is not None)"
    )
    assert run(sys.executable, "-c", code, PYTHONPATH=str(site)) == f"{site}/fastdeploy_vl/ops/sources True\n"
    code = "from fastdeploy_vl.plugin.launch.settings import configs_folder; print(configs_folder())"
    found = run(sys.executable, "-c", code, PYTHONPATH=str(site))
    assert found == f"{site}/fastdeploy_vl/plugin/configs\n"

    model, image = checkpoint_of("deepseek-vl2-mla"), IMAGES / "tiny.png"
    with Predictor(model) as predictor:
        reply = predictor.chat(ask("Hi", image), SamplingParams(temperature=0, max_tokens=8))
    command = [site / "bin" / "fastdeploy-vl", "chat", model, "Hi", "-i", image, "--max-tokens=8"]
    expected = reply.text.lstrip(" ").replace("\r\n", "\n").replace("\r", "\n")
    assert run(*command, PYTHONPATH=str(site)) == expected + "\n"
