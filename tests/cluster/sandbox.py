"""Runs this folder's tests in a network with loopback alone, since Ray listens on every interface.

python -m tests.cluster.sandbox [pytest's arguments]
"""

import os
import shutil
import sys

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
_INSIDE = 'ip link set lo up && hostname localhost && "$@"'


def main():
    if not shutil.which("weed"):
        sys.exit("These tests need SeaweedFS's weed on PATH; conda-forge has it as seaweedfs.")
    as_root = ["--map-root-user"] if os.geteuid() else []
    pytest = [sys.executable, "-m", "pytest", "-o", "testpaths=tests/cluster", *sys.argv[1:]]
    os.execvp("unshare", [*_UNSHARE, *as_root, "sh", "-c", _INSIDE, "sh", *pytest])


if __name__ == "__main__":
    main()
