"""Runs the command line, as `python -m fastdeploy_vl`."""

from fastdeploy_vl.cli.main import main

main()
