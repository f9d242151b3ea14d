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
    return [
        (language, code)
        for language, code, reason in examples_of(page)
        if language in ("sh", "python") and not reason
    ]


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
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "FASTDEPLOY_VL_READ": ""}}
    with contextlib.ExitStack() as servers:
        for language, written in runnable(page):
            code = written.replace("deepseek-ai/deepseek-vl2-tiny", str(checkpoint_of("deepseek-vl2-mha")))
            if code.startswith("fastdeploy-vl serve"):
                servers.enter_context(serving(code, **options))
            else:
                subprocess.run(
                    [*(["bash", "-e"] if language == "sh" else [sys.executable]), "-c", code],
                    check=True,
                    **options,
                )
