"""The bytes behind an image's path or URL."""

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
_MAX_REDIRECTS = 10

_system_certificates = functools.cache(ssl.create_default_context)  # httpx would trust only its own list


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
            # Only a coroutine can be given a deadline. It gets a thread, since this one may run a loop.
            download = asyncio.wait_for(_download(str(location), check_url, download_bytes), DOWNLOAD_SECONDS)
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, download).result()
        if scheme == "file":
            location = _file_url_path(str(location))
        elif scheme and "://" in str(location):
            raise InputError("only file:, data:, http: and https: URLs are supported")
        if not location:
            raise InputError("the path is empty")
        return (read_file or _read_file)(os.fspath(location))
    except InputError:
        raise
    except asyncio.TimeoutError:
        raise InputError(f"the download took more than {DOWNLOAD_SECONDS} seconds") from None
    except (OSError, ValueError) as error:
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


def client_options(url: str) -> dict[str, Any]:
    """For httpx, whose own reading of the proxy variables fails on common values such as `[::1]`."""
    import urllib.request  # slow to import

    parts = urllib.parse.urlsplit(url)
    proxy = (
        None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)
    )
    proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
    if proxy and not proxy.startswith(("http://", "https://")):
        raise InputError(f"{parts.scheme}_proxy must name an HTTP proxy")
    return {"proxy": proxy, "trust_env": False, "verify": _system_certificates()}


async def _download(url: str, check_url: Callable[[str], None], most: int | None) -> bytes:
    import httpx  # slow to import

    headers = {"User-Agent": "fastdeploy-vl", "Accept-Encoding": "identity"}
    try:
        for _ in range(_MAX_REDIRECTS):  # httpx would read a redirect's body, however long
            check_url(url := str(httpx.URL(url)))
            async with (
                httpx.AsyncClient(headers=headers, timeout=None, **client_options(url)) as client,
                client.stream("GET", url) as response,
            ):
                if response.next_request:
                    url = str(response.next_request.url)
                    continue
                if not response.is_success:
                    break
                check_size(int(response.headers.get("Content-Length", 0)), most)
                data = bytearray()
                async for chunk in response.aiter_raw():
                    data += chunk
                    check_size(len(data), most)
                return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, OverflowError) as error:
        raise OSError(str(error) or type(error).__name__) from None
    raise OSError(f"HTTP status {response.status_code} {response.reason_phrase}")
