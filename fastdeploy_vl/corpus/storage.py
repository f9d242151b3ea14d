"""Files by their URL, on any file system that fsspec has. Credentials are never part of a URL."""

import contextlib
import errno
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.files import replacing
from fastdeploy_vl.core.validation import is_url, user_path
from fastdeploy_vl.documents.failures import explain

logger = logging.getLogger(__name__)

# A file's version is a string that changes with its content. It is made of the size and of the first of these
# fields that the listing has, since each store has its own name for such a field.
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
# These errors are about one path. Any other may mean that the storage as a whole is in trouble.
_PATH_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
_QUERY_PARAMETER = re.compile(r"\?[\w-]+=")
_BLOCK_BYTES = 64 << 10  # An opened file is fetched in such blocks, since only its header is wanted.
_BUCKET_PROTOCOLS = ("s3", "s3a", "gs", "gcs")


class StorageError(FastDeployVLError):
    """The storage failed. This ends the run, unless a download fails while the storage still answers."""


class PathError(StorageError):
    """One path cannot be used, though others may."""


@dataclass(frozen=True, slots=True)
class Place:
    """A file or a folder, as any machine can find it."""

    protocol: str
    path: str  # It is absolute, and has no protocol.

    @classmethod
    def of(cls, name: str, given: object) -> "Place":
        """Takes a URL or a local path from the user. `name` is the option's, for an error."""
        if not is_url(given):
            return cls("file", os.path.abspath(user_path(name, given)))

        url = str(given)
        _refuse_secrets(name, url)
        protocol = url.partition("://")[0]
        if protocol == "memory" or "::" in url:
            raise InputError(f"{name} must be a single URL that other processes can open too")
        if protocol == "file":
            url = unquote(re.sub("^file://localhost/", "file:///", url), errors="surrogateescape")
        try:
            filesystem, path = fsspec.url_to_fs(url)
        except ImportError as error:
            advice = "pip install 'fastdeploy-vl[s3]'" if protocol.startswith("s3") else error
            raise InputError(f"{protocol}:// needs another package: {advice}") from None
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
        if isinstance(filesystem, LocalFileSystem):
            return cls("file", os.path.abspath(path))
        if not url.partition("://")[2].startswith(path.rstrip("/")):
            # The rest of the URL names a host, which must stay with the path.
            raise InputError(
                f"{name}: give the host of {protocol}:// in fsspec's configuration, not in the URL"
            )
        return cls(protocol, path.rstrip("/"))

    @property
    def url(self) -> str:
        return f"{self.protocol}://{self.path}"

    @property
    def is_local(self) -> bool:
        return self.protocol == "file"

    def __truediv__(self, name: str) -> "Place":
        return Place(self.protocol, posixpath.join(self.path, name))

    def exists(self) -> bool:
        with self._using("read") as filesystem:
            return bool(filesystem.exists(self.path))

    def is_folder(self) -> bool:
        with self._using("read") as filesystem:
            return bool(filesystem.info(self.path)["type"] == "directory")

    def check_storage(self) -> None:
        """Raises unless the storage answers a question about this path."""
        with contextlib.suppress(PathError):
            self.is_folder()

    def check_bucket(self) -> None:
        """Refuses a bucket that does not exist, which some stores would create at the first write."""
        if self.protocol not in _BUCKET_PROTOCOLS:
            return
        bucket = self.path.partition("/")[0]
        # Keys that are limited to some folders may not ask about their bucket.
        with self._using("find the bucket of") as filesystem, contextlib.suppress(PermissionError):
            filesystem.info(bucket)

    def names(self) -> list[str]:
        """Lists what lies directly in this folder, which need not exist."""
        with self._using("list") as filesystem:
            try:
                paths = filesystem.ls(self.path, detail=False)
            except FileNotFoundError:
                return []
        own_paths = [path for path in paths if path.rstrip("/") != self.path]
        return [posixpath.basename(path.rstrip("/")) for path in own_paths]

    def files(self) -> dict[str, tuple[int, str]]:
        """Gives the size and the version of each file here or below, by its path."""
        with self._using("list") as filesystem:
            options = {"on_error": "raise"} if self.is_local and os.path.isdir(self.path) else {}
            listing = filesystem.find(self.path, detail=True, **options)
        files = {}
        while listing:
            path, details = listing.popitem()  # This frees a long listing as it is read.
            if path.endswith("/"):
                continue  # Such an empty object stands for a folder.
            if self.is_local and details["type"] != "file" and os.path.exists(path):
                details = filesystem.info(path)  # The listing describes a link, and not its target.
                if details["type"] != "file":
                    logger.warning("skipped %r: it is a link to a folder, or no regular file", path)
                    continue
            files[path] = (details.get("size") or 0, _version_of(details))
        return files

    def read(self) -> bytes:
        with self._using("read") as filesystem:
            return bytes(filesystem.cat_file(self.path))

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        """Reads files of this folder side by side. One that has just been deleted gives None."""
        paths = [(self / name).path for name in names]
        with self._using("read") as filesystem:
            contents = filesystem.cat(paths, on_error="return") if paths else {}
            for content in contents.values():
                if isinstance(content, Exception) and not isinstance(content, FileNotFoundError):
                    raise content
        found = (contents.get(path) for path in paths)
        return [content if isinstance(content, bytes) else None for content in found]

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Opens the file without downloading more of it than is read."""
        with (
            self._using("read") as filesystem,
            filesystem.open(self.path, "rb", block_size=_BLOCK_BYTES) as file,
        ):
            yield file

    def download(self, target: Path) -> None:
        with self._using("read") as filesystem:
            filesystem.get_file(self.path, str(target))

    def write(self, data: bytes) -> None:
        with self._writing() as (filesystem, path):
            filesystem.pipe_file(path, data)

    def upload(self, source: Path) -> None:
        with self._writing() as (filesystem, path):
            filesystem.put_file(str(source), path)

    def remove(self) -> None:
        with self._using("delete") as filesystem, contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(self.path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[tuple[Any, str]]:
        """Gives the file system and the path to write to, such that the file appears whole or not at all.

        Object stores ensure that themselves. A local file is written under a hidden name, and then renamed.
        """
        with self._using("write") as filesystem:
            if not self.is_local:
                yield filesystem, self.path
                return
            with replacing(Path(self.path)) as partial:
                yield filesystem, str(partial)

    @contextlib.contextmanager
    def _using(self, action: str) -> Iterator[Any]:
        """Gives the file system, and turns its errors into ours. Every store has classes of its own."""
        try:
            # Other processes write to the same folders, so no listing may be remembered.
            yield fsspec.filesystem(self.protocol, use_listings_cache=False)
        except Exception as error:
            is_too_long = isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG
            kind = PathError if is_too_long or isinstance(error, _PATH_ERRORS) else StorageError
            raise kind(f"cannot {action} {self.url}: {_reason(error)}") from None


def _refuse_secrets(name: str, url: str) -> None:
    """Rejects a URL with credentials, since URLs go into logs and results. The error does not repeat it."""
    protocol, _, rest = url.partition("://")
    # A secret key may hold slashes, so the usual rule for where a host ends does not apply.
    before_slash = rest.partition("/")[0]
    has_password = ":" in before_slash and "@" in rest
    # An object's key may have a question mark, but hardly one with parameters after it.
    is_signed = "?" in rest if protocol.startswith("http") else bool(_QUERY_PARAMETER.search(rest))
    if has_password or is_signed:
        raise InputError(
            f"{name} has credentials in its URL: give them in the environment, or in fsspec's configuration"
        )


def _version_of(details: Mapping[str, Any]) -> str:
    stamp = next((details[field] for field in _VERSION_FIELDS if details.get(field)), "")
    return f"{details.get('size')} {stamp}"


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    if isinstance(error, PermissionError) and not error.strerror:
        return f"{error}; check the credentials and what they allow"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return explain(error)
