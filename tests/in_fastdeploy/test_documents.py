"""/v1/documents and the web page, on FastDeploy's server."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.documents.replaying import write_pdf
from tests.in_fastdeploy.serving import events, serving
from tests.server.serving import wait_until
from tests.support import cases_of, checkpoint_of

FIXTURE = "deepseek-vl2-mha"
ROUTE = "/v1/documents"
CONTEXT = 1280  # A random model fills it, so it is short.
EMBEDDED = f"""
import json, sys
from fastdeploy_vl import Predictor, read_pages

with Predictor(sys.argv[1], dtype="float32", max_model_len={CONTEXT}) as predictor:
    print(json.dumps([page.markdown for page in read_pages(predictor, sys.argv[2])]))
"""

pytestmark = pytest.mark.xdist_group("server for documents")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It takes fewer requests at once than a document asks questions."""
    flags = f"--max-model-len={CONTEXT}", "--max-concurrency=2", "--workers=1", "--enable-logprob"
    with serving(checkpoint_of(FIXTURE), tmp_path_factory.mktemp("server"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def pdf(tmp_path_factory):
    return write_pdf(tmp_path_factory.mktemp("files") / "a.pdf", [100, 101, 102])


def upload(data, **fields):
    return {"file": base64.b64encode(data).decode(), **fields}


def test_pages_read_as_on_the_embedded_engine(server, pdf):
    with ThreadPoolExecutor(1) as pool:
        embedded = pool.submit(
            subprocess.check_output, [sys.executable, "-c", EMBEDDED, checkpoint_of(FIXTURE), pdf]
        )
        whole = server.http.post(ROUTE, json=upload(pdf.read_bytes())).json()
    expected = json.loads(embedded.result())
    assert all(expected)
    assert [page["markdown"] for page in whole["pages"]] == expected

    start, page, end = events(server.http.post(ROUTE, json=upload(pdf.read_bytes(), pages="2", stream=True)))
    assert (start["numbers"], page, end["object"]) == ([2], whole["pages"][1], "document.end")


@pytest.mark.parametrize(
    ("body", "status"),
    [(upload(b"no document"), 400), ({"file": "?"}, 400), (upload(b"%PDF", model="another"), 404)],
)
def test_a_bad_upload_is_refused(server, body, status):
    response = server.http.post(ROUTE, json=body)
    assert response.status_code == status
    assert response.json()["error"]["message"]


def test_a_client_that_leaves_frees_its_places(server, pdf):
    with server.http.stream("POST", ROUTE, json=upload(pdf.read_bytes(), stream=True)) as response:
        lines = filter(None, response.iter_lines())
        assert "document.start" in next(lines)
        assert "document.page" in next(lines)
    wait_until(lambda: server.post(cases_of(FIXTURE)["text"]).is_success)
    server.assert_recorded(cases_of(FIXTURE)["text"])


def test_the_page_needs_no_key_but_its_routes_do(server):
    with httpx.Client(base_url=server.http.base_url, trust_env=False) as stranger:
        page = stranger.get("/")
        assert "<title>" in page.text
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert stranger.get("/static/page.js").headers["Content-Type"].startswith("text/javascript")
        assert stranger.post(ROUTE, json=upload(b"%PDF")).status_code == 401
