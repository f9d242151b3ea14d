import os
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fastdeploy_vl import InputError
from fastdeploy_vl.inputs import fetch as fetching
from fastdeploy_vl.inputs.access import FOLDER_VARIABLE, HOSTS_VARIABLE, ImageAccess

LOOPBACK = ImageAccess.allowing(None, ["127.0.0.1"])


class Handler(BaseHTTPRequestHandler):
    """/to?URL redirects, with a body that breaks off. Any other path gives b"image"."""

    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, target = self.path.partition("?")
        if path == "/to":
            self.send_response(302)
            self.send_header("Location", urllib.parse.unquote(target))
            self.send_header("Content-Length", str(1 << 30))
        else:
            self.send_response(200)
        self.end_headers()
        self.wfile.write(b"image")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch):
    """It answers as 127.0.0.1 and as localhost, which the rule takes for different hosts."""
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def access(tmp_path):
    """Allows tmp_path/media, through a link as operators' paths often are."""
    media = tmp_path / "media"
    (media / "sub").mkdir(parents=True)
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private" / "secret").write_bytes(b"secret")
    (media / "sub" / "a b.png").write_bytes(b"image")
    (media / "inner").symlink_to("sub/a b.png")
    (media / "outer").symlink_to("../media-private/secret")
    (media / "outer-folder").symlink_to("../media-private")
    (media / "loop").symlink_to("loop")
    os.mkfifo(media / "pipe")
    (tmp_path / "allowed").symlink_to("media")
    (tmp_path / "back").symlink_to("media")
    return ImageAccess.allowing(str(tmp_path / "allowed"), [])


def test_by_default_only_data_urls_are_read(site, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"image")
    assert ImageAccess().fetch("DATA:image/png;base64,aW1hZ2U=") == b"image"
    for location in (file, str(file), file.as_uri(), site.url):
        with pytest.raises(InputError, match="send a data: URL"):
            ImageAccess().fetch(location)
    assert site.paths == []


@pytest.mark.parametrize(
    "location",
    ["{}/media/sub/a b.png", "{}/allowed/inner", "file://{}/media/sub/a%20b.png", "inner", "sub/../inner"],
)
def test_files_in_the_folder_are_read(location, access, tmp_path):
    assert access.fetch(location.format(tmp_path)) == b"image"


@pytest.mark.parametrize(
    "location",
    [
        "{}/media-private/secret",
        "{}/media-private/missing",
        "{}/media/../media-private/secret",
        "file://{}/media/%2e%2e/media-private/secret",
        "{}/back/inner",  # would tell where a link outside leads
        "../media-private/secret",
        "~/media-private/secret",
        *("outer", "outer-folder/secret", "outer-folder/missing", "missing"),
        *("loop", "pipe", "sub", ".", "a\0b", "\ud800", "x" * 5000),
    ],
    ids=lambda location: ascii(location[:40]),
)
def test_everything_else_gets_one_message(location, access, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(InputError, match=r"^not a readable file within --allowed-local-media-path$"):
        access.fetch(location.format(tmp_path))


@pytest.mark.parametrize("name", ["outer", "outer-folder/secret"])
def test_a_link_that_appears_after_the_check_is_not_followed(name, access, tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)
    with pytest.raises(InputError, match="not a readable file"):
        ImageAccess(tmp_path / "media").fetch(name)


def test_an_allowed_host_is_read_through_redirects(site):
    assert LOOPBACK.fetch(f"{site.url}/to?/to?{site.url}/a.png") == b"image"
    assert len(site.paths) == 3
    named = ImageAccess.allowing(None, ["LocalHost"])
    assert named.fetch(f"HTTP://LOCALHOST:{site.server_port}") == b"image"


@pytest.mark.parametrize(
    "url",
    [
        "http://localhost:{port}/a.png",
        "http://127.0.0.1@localhost:{port}/a.png",
        "http://127.0.0.1:{port}@localhost:{port}/a.png",
        "http://127.0.0.1\\@localhost:{port}/a.png",
        "http://user:password@127.0.0.1:{port}/a.png",
        "http://localhost:{port}#@127.0.0.1/a.png",
        "http://localhost:{port}/http://127.0.0.1/",
        "http://127.0.0.%31:{port}/a.png",
        "ftp://127.0.0.1:{port}/a.png",
        "file://{file}",
    ],
)
def test_other_urls_are_refused_directly_and_after_a_redirect(url, site, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"image")
    url = url.format(port=site.server_port, file=file)
    redirect = f"/to?{urllib.parse.quote(url, safe='')}"
    for location in (url, site.url + redirect):
        with pytest.raises(InputError):
            LOOPBACK.fetch(location)
    assert site.paths == [redirect]


@pytest.mark.parametrize("allowed", ["local", "host", "a.localhost"])
def test_names_match_exactly(allowed, site):
    with pytest.raises(InputError, match="--allowed-media-domains"):
        ImageAccess.allowing(None, [allowed]).fetch(f"http://localhost:{site.server_port}/")


def test_the_size_limit_holds(site, access, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_IMAGE_BYTES", 4)
    for rule, location in ((access, "inner"), (LOOPBACK, site.url)):
        with pytest.raises(InputError, match="too large"):
            rule.fetch(location)


def test_redirects_count_towards_the_deadline(site, monkeypatch):
    answer = Handler.do_GET
    monkeypatch.setattr(Handler, "do_GET", lambda handler: time.sleep(0.3) or answer(handler))
    monkeypatch.setattr(fetching, "DOWNLOAD_SECONDS", 0.5)
    with pytest.raises(InputError, match="took more than"):
        LOOPBACK.fetch(f"{site.url}/to?/a.png")


def test_the_rule_travels_in_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wide = ImageAccess.allowing(".", ["A.test, b.test", "[::1]"])
    assert wide == ImageAccess(tmp_path, frozenset({"a.test", "b.test", "[::1]"}))
    for rule in (wide, ImageAccess()):
        for name in (FOLDER_VARIABLE, HOSTS_VARIABLE):
            monkeypatch.setenv(name, rule.environment()[name])
        assert ImageAccess.from_environment() == rule


@pytest.mark.parametrize("host", ["https://a.test", "*.a.test", "a.test:80", "a.test/images", "me@a.test"])
def test_an_operator_must_give_plain_names(host):
    with pytest.raises(InputError, match="must be a name"):
        ImageAccess.allowing(None, [host])
