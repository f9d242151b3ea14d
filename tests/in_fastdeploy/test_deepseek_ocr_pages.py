"""DeepSeek-OCR's pages on FastDeploy's server, by /v1/documents and by `--server`."""

import base64
import json
import subprocess
import sys

import pytest

from fastdeploy_vl import read_pages
from tests.documents.replaying import write_pdf
from tests.in_fastdeploy.serving import serving
from tests.support import checkpoint_of

CHECKPOINT = checkpoint_of("deepseek-ocr")
CONTEXT = 1024  # A random model fills it, so it is short.
EMBEDDED = f"""
import json, sys
from fastdeploy_vl import Predictor, read_pages

with Predictor(sys.argv[1], dtype="float32", max_model_len={CONTEXT}) as predictor:
    [page] = read_pages(predictor, sys.argv[2], task="text")
print(json.dumps(page.markdown))
"""


@pytest.mark.slow
def test_a_page_reads_as_on_the_embedded_engine(tmp_path, caplog):
    pdf = write_pdf(tmp_path / "a.pdf", [100])
    expected = json.loads(subprocess.check_output([sys.executable, "-c", EMBEDDED, CHECKPOINT, pdf]))
    assert expected
    with serving(
        CHECKPOINT, tmp_path, f"--max-model-len={CONTEXT}", "--workers=1", "--enable-logprob"
    ) as server:
        upload = {"file": base64.b64encode(pdf.read_bytes()).decode(), "task": "text"}
        [uploaded] = server.http.post("/v1/documents", json=upload).json()["pages"]
        key = server.http.headers["Authorization"].removeprefix("Bearer ")
        [remote] = read_pages(CHECKPOINT, pdf, server=str(server.http.base_url), api_key=key, task="text")
    assert uploaded["markdown"] == remote.markdown == expected
    assert "refuses" not in caplog.text
