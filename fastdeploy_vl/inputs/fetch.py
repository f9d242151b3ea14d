"""The bytes behind an image's path or URL."""

import base64
import binascii
import contextlib
import http.client
import os
import socket
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import IO, Any

from fastdeploy_vl.core.errors import InputError

MAX_IMAGE_BYTES = 512 << 20
DOWNLOAD_SECONDS = 60


def fetch(
    location: str | os.PathLike[str],
    read_file: Callable[[str], bytes] | None = None,
    check_url: Callable[[str], None] = lambda url: None,
    download_bytes: int | None = None,
) -> bytes:
    """Reads a path, or a `file:`, `data:`, `http:` or `https:` URL.

    A server gives its own `read_file`, and a `check_url` that may refuse each request, redirects included.
    """
    scheme = location.partition(":")[0].lower() if isinstance(location, str) and ":" in location else ""
    try:
        if scheme == "data":
            return _decode_data_url(str(location))
        if scheme in ("http", "https"):
            return _download(str(location), check_url, download_bytes)
        if scheme == "file":
            location = _file_url_path(str(location))
        elif scheme and "://" in str(location):
            raise InputError("only file:, data:, http: and https: URLs are supported")
        if not location:
            raise InputError("the path is empty")
        return (read_file or _read_file)(os.fspath(location))
    except InputError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"cannot be read: {cause}") from None


def check_size(size: int, most: int | None = None) -> None:
    if size > (most := most or MAX_IMAGE_BYTES):
        limit = f"{most:,} bytes" if most % 2**20 else f"{most >> 20} MiB"
        raise InputError(f"the file is too large: the limit is {limit}")


def _file_url_path(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    if parts.netloc not in ("", "localhost"):
        raise InputError("a file: URL must have the form file:///absolute/path")
    return urllib.parse.unquote(parts.path, errors="surrogateescape")  # file names need not be UTF-8


def _read_file(name: str) -> bytes:
    path = Path(os.path.expanduser(name))  # Path.expanduser refuses "~draft.png"
    check_size(path.stat().st_size)
    with path.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)  # pipes and devices have no size


def _decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError("a data: URL must have the form data:image/png;base64,...")
    check_size(len(payload) * 3 // 4)
    data = urllib.parse.unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    data = b"".join(data.split()).rstrip(b"=")  # line breaks, lost padding and the URL alphabet are common
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except binascii.Error:
        raise InputError("the data: URL is not valid base64") from None


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, check_url: Callable[[str], None], deadline: float) -> None:
        self._check_url, self._deadline = check_url, deadline

    def redirect_request(
        self, req: urllib.request.Request, fp: IO[bytes], code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        fp.close()  # or urllib reads the redirect's body, however long
        _check_time(self._deadline)
        self._check_url(newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)


class _Watchdog(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Cuts its connections when time is up. A timeout alone starts anew with every byte."""

    def __init__(self) -> None:
        super().__init__()
        self._sockets: list[socket.socket] = []
        self._expired = False
        self._timer = threading.Timer(DOWNLOAD_SECONDS, self._cut)
        self._timer.daemon = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._timer.start()
        try:
            yield
        finally:
            self._timer.cancel()
            self._timer.join()
            for own in self._sockets:
                own.close()

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> Any:
        def connection(*arguments: Any, **keywords: Any) -> Any:
            made = http_class(*arguments, **keywords)
            made._create_connection = self._connect
            return made

        return super().do_open(connection, req, **options)

    def _connect(self, *arguments: Any) -> socket.socket:
        made = socket.create_connection(*arguments)
        self._sockets.append(made.dup())  # TLS takes the original over
        if self._expired:
            self._cut()
        return made

    def _cut(self) -> None:
        self._expired = True
        for own in self._sockets:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)


def _check_time(deadline: float) -> None:
    if monotonic() > deadline:
        raise InputError(f"the download took more than {DOWNLOAD_SECONDS} seconds")


def _download(url: str, check_url: Callable[[str], None], most: int | None) -> bytes:
    quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    check_url(quoted)
    request = urllib.request.Request(quoted, headers={"User-Agent": "fastdeploy-vl"})
    deadline = monotonic() + DOWNLOAD_SECONDS
    data = bytearray()
    watchdog = _Watchdog()
    opener = urllib.request.build_opener(_CheckedRedirects(check_url, deadline), watchdog)
    try:
        with watchdog.watching(), opener.open(request, timeout=DOWNLOAD_SECONDS) as response:
            promised = int(response.headers.get("Content-Length", 0))
            check_size(promised, most)
            while chunk := response.read1(1 << 20):
                data += chunk
                check_size(len(data), most)
                _check_time(deadline)
    finally:
        _check_time(deadline)  # a cut connection looks like any other failure, or like the end
    if len(data) < promised:
        raise InputError(f"the download broke off after {len(data)} of {promised} bytes")
    return bytes(data)
