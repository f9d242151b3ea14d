import http.server
import threading

import pytest

from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.images import ImageFile
from tests.server.serving import Gate, data_url, finish, png, refusal, serving, user

MOST = 10_000


class Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        data = png().ljust({"/full": MOST, "/over": MOST + 1}.get(self.path, 0), b"\0")
        self.send_response(302 if self.path == "/away" else 200)
        self.send_header("location", f"http://localhost:{self.server.server_port}/elsewhere")
        self.send_header("content-length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_arguments):
        pass


@pytest.fixture(scope="module")
def site():
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "*")
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (inside := tmp_path_factory.mktemp("media") / "inside").mkdir()
    for path in (inside / "in.png", inside.parent / "out.png"):
        path.write_bytes(png())
    (inside / "link.png").symlink_to(inside.parent / "out.png")
    return inside


@pytest.fixture(scope="module")
def allowing(folder):
    access = ImageAccess.allowing(str(folder), ["127.0.0.1"])
    with serving("dots-ocr", access=access, limits={"max_body_bytes": MOST, "held_bytes": 2}) as server:
        yield server


def answer(server, url):
    return server.create(user("?", url)).choices


def test_only_data_urls_by_default(ocr, site, folder):
    for url in (str(folder / "in.png"), (folder / "in.png").as_uri(), f"{site.url}/unasked"):
        for part in ({"image_url": {"url": url}}, {"image_url": url}, {"image": url}):
            messages = [{"role": "user", "content": [{"type": next(iter(part)), **part}]}]
            assert "send a data: URL" in refusal(ocr.post(messages))["message"]
    assert "/unasked" not in site.asked


def test_an_allowed_folder(allowing, folder):
    assert answer(allowing, (folder / "in.png").as_uri()) == answer(allowing, data_url(png()))
    for name in ("../out.png", "link.png", "missing.png"):
        assert (
            "--allowed-local-media-path" in refusal(allowing.post(user("?", f"{folder}/{name}")))["message"]
        )


def test_an_allowed_host(allowing, site):
    assert answer(allowing, f"{site.url}/full") == answer(allowing, data_url(png()))
    for url in (f"{site.url}/away", f"http://localhost:{site.server_port}/elsewhere"):
        assert "--allowed-media-domains" in refusal(allowing.post(user("?", url)))["message"]
    assert "/elsewhere" not in site.asked
    assert "image 2" in refusal(allowing.post(user("?", f"{site.url}/a", f"{site.url}/over")))["message"]


def test_downloads_that_could_never_fit_are_not_told_to_try_again(allowing, site):
    assert "files" in refusal(allowing.post(user("?", *[f"{site.url}/full"] * 2)), 413)["message"]


@pytest.mark.parametrize(("owner", "name"), [(ImageFile, "decode"), (Pictures, "do_GET")])
def test_a_slow_image_stalls_no_other_stream(allowing, site, monkeypatch, owner, name):
    monkeypatch.setattr(allowing.model.engine._loop, "encoded", ())  # so that it is decoded again
    with Gate() as gate:
        monkeypatch.setattr(owner, name, gate.before(getattr(owner, name)))
        slow = [allowing.begin(user("?", f"{site.url}/a")) for _ in range(5)]
        gate.wait_until_reached()
        other = user("?", data_url(png())) if owner is Pictures else None
        assert list(allowing.create(other, stream=True))[-1].choices[0].finish_reason == "length"
    assert [finish(connection)[0] for connection in slow] == [200] * 5
