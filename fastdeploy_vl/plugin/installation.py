"""Finds out which FastDeploy is installed, and whether the plugin fits it, without importing it."""

import functools
import importlib.util
import re
from pathlib import Path

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.plugin.releases import PUBLISHED_VERSION, RELEASES, Release, release_of
from fastdeploy_vl.plugin.source_names import names_in

SERVER = "fastdeploy.entrypoints.openai.api_server"
ADAPTER_VARIABLE = "FASTDEPLOY_VL_MERGED_ADAPTER"  # It names the adapter that the served weights have.
CONTROL_ROUTES_VARIABLE = "FASTDEPLOY_VL_CONTROL_ROUTES"  # It is 1 if clients may pause and abort.

# The first form stands in a wheel's version.txt, and the second in a source tree's setup.py.
_VERSION = re.compile(r'(?:fastdeploy version: *|"FASTDEPLOY_VERSION", ")([\w.+-]+)')
_HOW_TO_INSTALL = (
    f"install fastdeploy-gpu {PUBLISHED_VERSION} from Paddle's own index, as docs/fastdeploy.md shows"
)


def check_fastdeploy() -> str:
    """Gives the installed version. It raises unless that has every name that the plugin relies on."""
    folder = _package_folder()
    version = _version(folder)
    release = _supported_release(version)
    missing = _missing_names(folder, release)
    if missing:
        raise FastDeployVLError(
            f"FastDeploy {version} differs from the tested one in {', '.join(missing)}: "
            f"build it from commit {release.commit}, as docs/fastdeploy.md shows"
        )
    return version


@functools.cache
def installed_release() -> Release:
    version = _version(_package_folder())
    return _supported_release(version)


def expected_release() -> Release:
    """Gives the installed release, or else the published one. A dry run needs no FastDeploy."""
    try:
        return installed_release()
    except FastDeployVLError:
        return _supported_release(PUBLISHED_VERSION)


def _package_folder() -> Path:
    spec = importlib.util.find_spec("fastdeploy")
    if spec is None or spec.origin is None:
        raise FastDeployVLError(f"FastDeploy is not installed: {_HOW_TO_INSTALL}")
    folder = Path(spec.origin).parent
    if not (folder / "model_executor").is_dir():
        raise FastDeployVLError(
            f"{folder} is not FastDeploy 2 (PyPI's `fastdeploy` is an unrelated project): "
            f"uninstall it, and {_HOW_TO_INSTALL}"
        )
    return folder


def _version(folder: Path) -> str:
    """Reads the version from a wheel's files or from a source tree's."""
    for path in (folder / "version.txt", folder.parent / "setup.py"):
        if not path.is_file():
            continue
        found = _VERSION.search(path.read_text(errors="replace"))
        if found:
            return found[1]
    return "of an unknown version"


def _supported_release(version: str) -> Release:
    release = release_of(version)
    if release is None:
        supported = " and ".join(RELEASES)
        raise FastDeployVLError(f"FastDeploy {version} is unsupported, unlike {supported}: {_HOW_TO_INSTALL}")
    return release


def _missing_names(folder: Path, release: Release) -> list[str]:
    """Gives the full names of all that the release should have, and that the source in `folder` lacks."""

    @functools.cache
    def defined_in(module: str) -> set[str]:
        path = folder.joinpath(*module.split(".")).with_suffix(".py")
        return names_in(path) if path.is_file() else set()

    return [
        f"fastdeploy.{module}.{name}" for module, name in release.names() if name not in defined_in(module)
    ]
