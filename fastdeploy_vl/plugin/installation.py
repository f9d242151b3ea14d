"""Whether the right FastDeploy is installed, found out without importing it."""

import importlib.util
import re
from pathlib import Path

from fastdeploy_vl.core.errors import FastDeployVLError

RELEASE = "2.6"
ADAPTER_VARIABLE = "FASTDEPLOY_VL_MERGED_ADAPTER"  # its name, if the served weights have one
SERVER = "fastdeploy.entrypoints.openai.api_server"
_HOW_TO_INSTALL = f"install fastdeploy-gpu {RELEASE} from Paddle's own index, as docs/fastdeploy.md shows"


def check_fastdeploy() -> str:
    """Gives its version. The plugin overrides private methods, so any other release is refused."""
    spec = importlib.util.find_spec("fastdeploy")
    if spec is None or spec.origin is None:
        raise FastDeployVLError(f"FastDeploy is not installed: {_HOW_TO_INSTALL}")
    folder = Path(spec.origin).parent
    if not (folder / "model_executor").is_dir():
        raise FastDeployVLError(
            f"{folder} is not FastDeploy 2 (PyPI's `fastdeploy` is an unrelated project): "
            f"uninstall it, and {_HOW_TO_INSTALL}"
        )
    version = _version(folder)
    if version.split(".")[:2] != RELEASE.split("."):
        raise FastDeployVLError(f"FastDeploy {version} is unsupported: {_HOW_TO_INSTALL}")
    return version


def _version(folder: Path) -> str:
    """A wheel has it in version.txt, and a source tree in setup.py."""
    for path in (folder / "version.txt", folder.parent / "setup.py"):
        text = path.read_text(errors="replace") if path.is_file() else ""
        if found := re.search(r'(?:fastdeploy version: *|"FASTDEPLOY_VERSION", ")([\w.+-]+)', text):
            return found[1]
    return "of an unknown version"
