"""`fastdeploy-vl convert` as a script: python tools/convert_hf.py SOURCE OUTPUT [OPTIONS]."""

import sys

from fastdeploy_vl.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "convert")
    main()
