import asyncio
import base64
import contextlib
import socket
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fastdeploy_vl import InputError
from fastdeploy_vl.inputs import fetch as fetching
from fastdeploy_vl.inputs.fetch import fetch
from fastdeploy_vl.inputs.images import load_image

DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()
# path: status, headers, body
REPLIES = {
    "/image": (200, {"Content-Length": 256}, DATA),
    "/unsized": (200, {}, DATA),
    "/chunked": (200, {"Transfer-Encoding": "chunked"}, b"100\r\n" + DATA + b"\r\n0\r\n\r\n"),
    "/a%20%C3%A9.png?q=%2F&r=1": (200, {}, DATA),
    "/moved": (302, {"Location": "/image"}, b""),
    "/loop": (302, {"Location": "/loop"}, b""),
    "/cut": (200, {"Content-Length": 300}, DATA),
    "/huge": (200, {"Content-Length": 1 << 40}, b""),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = REPLIES.get(self.path, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with HTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "name",
    ["a b.png", "图片é.png", "100%20.png", "a#b?c.png", "12:30.png", "~draft.png", "a\nb", "\udcff.png"],
)
def test_paths_and_file_urls(name, tmp_path, monkeypatch):
    path = tmp_path / name
    path.write_bytes(DATA)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    url = path.as_uri()
    for location in (path, str(path), name, f"~/{name}", url, url.replace("file://", "FILE://localhost")):
        assert fetch(location) == DATA


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f"DATA:;BASE64,{BASE64.rstrip('=')}",
        f"data:image/png;base64,{base64.encodebytes(DATA).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:image/png;base64,{urllib.parse.quote(BASE64)}",
        f"data:image/png,{urllib.parse.quote(DATA)}",
    ],
    ids=["plain", "unpadded", "wrapped", "url-alphabet", "quoted", "no-base64"],
)
def test_data_urls(url):
    assert fetch(url) == DATA


@pytest.mark.parametrize("path", ["/image", "/unsized", "/chunked", "/moved", "/a é.png?q=%2F&r=1#part"])
def test_downloads(site, path):
    assert fetch(site + path) == DATA


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/missing", "404"), ("/loop", "302"), ("/cut", "256 bytes, expected 300"), ("/huge", "too large")],
)
def test_failed_downloads(site, path, cause):
    with pytest.raises(InputError, match=cause) as failure:
        fetch(site + path)
    assert "\n" not in str(failure.value)


def test_a_download_works_beside_a_running_event_loop(site):
    async def download():
        return fetch(f"{site}/image")

    assert asyncio.run(download()) == DATA


@pytest.mark.parametrize(
    "start",
    [
        b"HTTP/1.1 200 OK\r\nX-Slow: ",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n\r\n",
    ],
    ids=["headers", "chunk-size", "body"],
)
def test_a_reply_that_trickles_is_cut_off(start, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fetching, "DOWNLOAD_SECONDS", 0.2)
    sent_everything = threading.Event()

    def trickle():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(start)
            for _ in range(2000):
                connection.sendall(b"0")
                time.sleep(0.005)
            sent_everything.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=trickle, daemon=True)).start()
        with pytest.raises(InputError, match="took more than"):
            fetch(f"http://127.0.0.1:{listener.getsockname()[1]}/")
        thread.join()
    assert not sent_everything.is_set()


def test_every_source_has_the_size_limit(site, tmp_path, monkeypatch):
    (tmp_path / "big").write_bytes(DATA)
    monkeypatch.setattr(fetching, "MAX_IMAGE_BYTES", 255)
    for source in (DATA, tmp_path / "big", f"data:;base64,{BASE64}", f"{site}/image", f"{site}/unsized"):
        with pytest.raises(InputError, match="too large"):
            load_image(source)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("missing.png", r"\('missing.png'\): cannot be read: No such file"),
        (".", "Is a directory"),
        ("", "the path is empty"),
        ("a\0b", "null"),
        pytest.param("A" * 5000, "too long", id="long"),
        ("unknown://image.png", "only file:, data:, http: and https:"),
        ("file://folder/image.png", "file:///absolute/path"),
        ("http://", "cannot be read"),
        ("data:image/png;base64", "must have the form"),
        ("data:image/png;base64,!!!!", "not valid base64"),
        ("data:image/png;base64,", "empty"),
    ],
)
def test_bad_locations(location, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(InputError, match=cause) as failure:
        load_image(location)
    assert len(str(failure.value)) < 200


@pytest.mark.parametrize(
    "variables",
    [
        {"all_proxy": "socks5://127.0.0.1:1"},
        {"no_proxy": "::1/128,[::1],127.0.0.1", "http_proxy": "127.0.0.1:1"},
    ],
)
def test_common_proxy_variables_do_no_harm(site, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert fetch(f"{site}/moved") == DATA


def test_a_proxy_is_used(site, monkeypatch):
    monkeypatch.setitem(REPLIES, "http://127.0.0.1:1/far", REPLIES["/image"])
    monkeypatch.setenv("no_proxy", "other.example")
    monkeypatch.setenv("http_proxy", site)
    assert fetch("http://127.0.0.1:1/far") == DATA
