"""Decides which paths and URLs a server's clients may name."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.inputs import fetch as fetching

FOLDER_VARIABLE = "FASTDEPLOY_VL_MEDIA_PATH"
HOSTS_VARIABLE = "FASTDEPLOY_VL_MEDIA_DOMAINS"

# These are narrower than any URL parser, so that none can find another host in a URL that they accept.
# They allow no credentials, escapes or backslashes.
_HOST = r"[a-z0-9._-]+|\[[0-9a-f:.]+\]"
_URL_START = re.compile(
    rf"https?://(?P<host>{_HOST})(?::[0-9]{{1,5}})?(?:[/?#]|\Z)", re.ASCII | re.IGNORECASE
)


@dataclass(frozen=True)
class ImageAccess:
    """Allows `data:` URLs, and the folder and hosts that the operator adds."""

    folder: Path | None = None  # It is an absolute path.
    hosts: frozenset[str] = frozenset()  # They are in lower case.

    @classmethod
    def allowing(cls, folder: str | None, hosts: Iterable[str]) -> "ImageAccess":
        """Checks the operator's settings. Each of `hosts` may be a list with commas."""
        names: set[str] = set()
        for text in hosts:
            names.update(name.strip().lower() for name in text.split(","))
        names.discard("")
        for name in sorted(names):
            if not re.fullmatch(_HOST, name):
                raise InputError(
                    f"an allowed media domain must be a name such as images.example.com, "
                    f"without a scheme, port or wildcard, not {brief(name)}"
                )
        path = None
        if folder:
            path = Path(os.path.abspath(os.path.expanduser(folder)))
            if not os.path.isdir(path):
                raise InputError(f"the allowed media path {path} is not a folder")
        return cls(path, frozenset(names))

    @classmethod
    def from_environment(cls) -> "ImageAccess":
        return cls.allowing(os.environ.get(FOLDER_VARIABLE), [os.environ.get(HOSTS_VARIABLE, "")])

    def environment(self) -> dict[str, str]:
        """Returns both variables, even if empty, so that an inherited one allows nothing more."""
        return {FOLDER_VARIABLE: str(self.folder or ""), HOSTS_VARIABLE: ",".join(sorted(self.hosts))}

    def fetch(self, location: str | os.PathLike[str], download_bytes: int | None = None) -> bytes:
        """Returns the bytes behind a path or URL that is allowed, and rejects any other."""
        return fetching.fetch(location, self._read_file, self._check_url, download_bytes)

    def _check_url(self, url: str) -> None:
        if not self.hosts:
            raise InputError("this server downloads nothing (see --allowed-media-domains): send a data: URL")
        url_start = _URL_START.match(url)
        if url_start is None or url_start["host"].lower() not in self.hosts:
            raise InputError(
                "the URL, or a redirect from it, is not a plain one of a host in --allowed-media-domains"
            )

    def _read_file(self, name: str) -> bytes:
        """Reads a file in the folder. Every failure has the same message, so none tells what exists."""
        if self.folder is None:
            raise InputError("this server opens no files (see --allowed-local-media-path): send a data: URL")
        try:
            descriptor = _open_within(self.folder, name)
        except (OSError, ValueError):
            raise InputError("not a readable file within --allowed-local-media-path") from None
        with open(descriptor, "rb") as file:
            fetching.check_size(os.fstat(descriptor).st_size)
            return file.read(fetching.MAX_IMAGE_BYTES + 1)


def _open_within(folder: Path, name: str) -> int:
    """Opens a regular file whose path lies in `folder` both as written and with its links resolved."""
    root = Path(os.path.realpath(folder))
    written = Path(os.path.normpath(folder / name))
    # Each `relative_to` is a check: it raises ValueError for a path that lies outside.
    base = folder if written.is_relative_to(folder) else root
    inside = written.relative_to(base)
    resolved = Path(os.path.realpath(root / inside))
    *parents, last = resolved.relative_to(root).parts
    with contextlib.ExitStack() as opened:
        # This opens one folder at a time and follows no link, since one may have been put there meanwhile.
        parent = None
        for part in (str(root), *parents):
            parent = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            opened.callback(os.close, parent)
        descriptor = os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise ValueError("not a regular file")
    return descriptor
