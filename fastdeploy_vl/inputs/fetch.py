"""Fetches the bytes behind an image's path or URL."""

import asyncio
import base64
import binascii
import functools
import os
import ssl
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastdeploy_vl.core.errors import InputError

MAX_IMAGE_BYTES = 512 << 20
DOWNLOAD_SECONDS = 60
_MAX_REQUESTS = 10  # A download may take this many, so it follows nine redirects.
_MIB = 1 << 20

_system_certificates = functools.cache(ssl.create_default_context)  # httpx would trust only its own list.


def _allow_any_url(_url: str) -> None:
    """Stands for `check_url` where nothing is refused."""


def fetch(
    location: str | os.PathLike[str],
    read_file: Callable[[str], bytes] | None = None,
    check_url: Callable[[str], None] = _allow_any_url,
    download_bytes: int | None = None,
) -> bytes:
    """Reads a path, or a `file:`, `data:`, `http:` or `https:` URL.

    A server gives its own `read_file`, and a `check_url` that may refuse each request, redirects included.
    """
    scheme = _scheme_of(location)
    try:
        if scheme == "data":
            return _decode_data_url(str(location))
        if scheme in ("http", "https"):
            return _download_with_deadline(str(location), check_url, download_bytes)
        if scheme == "file":
            location = _file_url_path(str(location))
        elif scheme and "://" in str(location):
            raise InputError("only file:, data:, http: and https: URLs are supported")
        if not location:
            raise InputError("the path is empty")
        read = read_file or _read_file
        return read(os.fspath(location))
    except InputError:
        raise
    except asyncio.TimeoutError:
        raise InputError(f"the download took more than {DOWNLOAD_SECONDS} seconds") from None
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error)
        one_line = " ".join(cause.split())
        raise InputError(f"cannot be read: {one_line}") from None


def check_size(size: int, max_bytes: int | None = None) -> None:
    """Rejects a file of more than `max_bytes`, which is `MAX_IMAGE_BYTES` by default."""
    max_bytes = max_bytes or MAX_IMAGE_BYTES
    if size > max_bytes:
        limit = f"{max_bytes // _MIB} MiB" if max_bytes % _MIB == 0 else f"{max_bytes:,} bytes"
        raise InputError(f"the file is too large: the limit is {limit}")


def _scheme_of(location: str | os.PathLike[str]) -> str:
    """Returns what stands before a string's first colon, in lower case. A path object has no scheme."""
    if not isinstance(location, str) or ":" not in location:
        return ""
    return location.partition(":")[0].lower()


def _file_url_path(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    if parts.netloc not in ("", "localhost"):
        raise InputError("a file: URL must have the form file:///absolute/path")
    return urllib.parse.unquote(parts.path, errors="surrogateescape")  # File names need not be UTF-8.


def _read_file(name: str) -> bytes:
    path = Path(os.path.expanduser(name))  # `Path.expanduser` refuses "~draft.png".
    check_size(path.stat().st_size)
    with path.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)  # Pipes and devices have no size.


def _decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError("a data: URL must have the form data:image/png;base64,...")
    check_size(len(payload) * 3 // 4)  # Base64 has 3 bytes in 4 characters.
    data = urllib.parse.unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    # Line breaks, lost padding and the URL alphabet are common.
    data = b"".join(data.split()).rstrip(b"=")
    padding = b"=" * (-len(data) % 4)
    try:
        return base64.b64decode(data + padding, altchars=b"-_", validate=True)
    except binascii.Error:
        raise InputError("the data: URL is not valid base64") from None


def client_options(url: str) -> dict[str, Any]:
    """Returns the proxy and the certificates for an httpx client that will ask for this URL.

    httpx's own reading of the proxy variables fails on common values such as `[::1]`.
    """
    return {"proxy": _proxy_for(url), "trust_env": False, "verify": _system_certificates()}


def _proxy_for(url: str) -> str | None:
    import urllib.request  # It is slow to import.

    parts = urllib.parse.urlsplit(url)
    if urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    if proxy and not proxy.startswith(("http://", "https://")):
        raise InputError(f"{parts.scheme}_proxy must name an HTTP proxy")
    return proxy


def _download_with_deadline(url: str, check_url: Callable[[str], None], max_bytes: int | None) -> bytes:
    # Only a coroutine can be given a deadline. It gets a thread, since this one may run an event loop.
    download = asyncio.wait_for(_download(url, check_url, max_bytes), DOWNLOAD_SECONDS)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, download).result()


async def _download(url: str, check_url: Callable[[str], None], max_bytes: int | None) -> bytes:
    import httpx  # It is slow to import.

    headers = {"User-Agent": "fastdeploy-vl", "Accept-Encoding": "identity"}
    try:
        # Redirects are followed here, since httpx would read a redirect's body, however long.
        for _ in range(_MAX_REQUESTS):
            url = str(httpx.URL(url))
            check_url(url)
            async with (
                httpx.AsyncClient(headers=headers, timeout=None, **client_options(url)) as client,
                client.stream("GET", url) as response,
            ):
                if response.next_request:
                    url = str(response.next_request.url)
                    continue
                if not response.is_success:
                    break
                declared_size = int(response.headers.get("Content-Length", 0))
                check_size(declared_size, max_bytes)
                data = bytearray()
                async for chunk in response.aiter_raw():
                    data += chunk
                    check_size(len(data), max_bytes)
                return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, OverflowError) as error:
        raise OSError(str(error) or type(error).__name__) from None
    raise OSError(f"HTTP status {response.status_code} {response.reason_phrase}")
