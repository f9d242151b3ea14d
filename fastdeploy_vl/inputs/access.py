"""Which paths and URLs a server's clients may name."""

import os
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_vl.errors import InputError
from fastdeploy_vl.inputs.fetch import fetch

FOLDER_VARIABLE, HOSTS_VARIABLE = "FASTDEPLOY_VL_MEDIA_PATH", "FASTDEPLOY_VL_MEDIA_DOMAINS"


@dataclass(frozen=True)
class ImageAccess:
    """`data:` URLs, and whatever the operator adds."""

    folder: Path | None = None
    hosts: frozenset[str] = frozenset()

    @classmethod
    def from_environment(cls) -> "ImageAccess":
        folder, hosts = os.environ.get(FOLDER_VARIABLE), os.environ.get(HOSTS_VARIABLE, "")
        return cls(Path(folder) if folder else None, frozenset(filter(None, hosts.split(","))))

    def fetch(self, location: str | os.PathLike[str]) -> bytes:
        if str(location)[:5].lower() != "data:":
            raise InputError("this server takes images only as data: URLs")
        return fetch(location)
