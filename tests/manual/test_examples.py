"""Runs each page's examples in order, as a reader would. A fixture stands in for the large weights."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fastdeploy_vl.models.registry import open_family
from tests.adapting import random_adapter
from tests.manual_pages import PAGES, ROOT, examples_of
from tests.support import REAL_SMOLVLM, checkpoint_of


def runnable(page):
    """Each example's language and code, and the output that the page shows after it."""
    examples = []
    for language, code, reason in examples_of(page):
        if language == "text":
            examples[-1]["shown"] = code
        else:
            examples.append({"language": language, "code": code, "reason": reason, "shown": ""})
    return [each for each in examples if each["language"] in ("sh", "python") and not each["reason"]]


def check_output(output, shown):
    """The pieces between the shown output's ellipses must come in order."""
    position = 0
    for piece in shown.split("…"):
        position = output.find(piece.strip(), position)
        assert position >= 0, f"{piece!r} is not in {output}"
        position += len(piece.strip())


@contextlib.contextmanager
def serving(command, **options):
    with subprocess.Popen(shlex.split(command), stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            assert any(line.startswith("Serving on") for line in server.stderr)
            yield
        finally:
            server.terminate()


@pytest.mark.download
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_examples(page, tmp_path):
    for folder in ("examples", "tests", "tools"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    random_adapter(open_family(REAL_SMOLVLM).checkpoint.folder, tmp_path / "my-adapter", "q_proj")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PATH": path, "FASTDEPLOY_VL_READ": "", "PYTHONUNBUFFERED": "1"},
    }
    with contextlib.ExitStack() as servers:
        for example in runnable(page):
            fixture = str(checkpoint_of("deepseek-vl2-mha"))
            code = example["code"].replace("deepseek-ai/deepseek-vl2-tiny", fixture)
            if code.startswith("fastdeploy-vl serve"):
                servers.enter_context(serving(code, **options))
                continue
            program = ["bash", "-e"] if example["language"] == "sh" else [sys.executable]
            ended = subprocess.run(
                [*program, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
            )
            assert ended.returncode == 0, ended.stdout
            check_output(ended.stdout, example["shown"])
