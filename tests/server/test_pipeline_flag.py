"""`serve --pipeline-parallel-size`, which only the embedded engine can follow."""

import pytest

from fastdeploy_vl import InputError
from tests.server.test_command import start  # noqa: F401


@pytest.mark.parametrize(
    "line", ["-pp 2", "-pp=2", "--pipeline-parallel-size 2", "--pipeline_parallel_size=2"]
)
def test_the_flag_chooses_the_embedded_engine(start, line):  # noqa: F811
    engine, (_, _, _, settings, _, _), _ = start(line)
    assert (engine, settings["pipeline_parallel_size"]) == ("embedded", 2)


def test_one_stage_leaves_the_choice_to_fastdeploy(start):  # noqa: F811
    assert start("-pp 1")[:2] == ("fastdeploy", [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--engine fastdeploy -pp 2", "FastDeploy has no pipeline parallelism"),
        ("--dry-run -pp 2", "FastDeploy has no pipeline parallelism"),
        ("-pp 2 -tp 2", "the embedded engine has no --tensor-parallel-size 2"),
    ],
)
def test_the_flag_is_never_ignored(start, line, message):  # noqa: F811
    with pytest.raises(InputError, match=message):
        start(line)
