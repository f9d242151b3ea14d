"""Folders that earlier releases wrote still open, and mean the same."""

import json
from pathlib import Path

import pytest

from fastdeploy_vl import Predictor
from fastdeploy_vl.checkpoint import checksums
from tests.support import IMAGES, ask, assert_recorded, greedy

FORMATS = Path(__file__).parents[1] / "formats"
REPLIES = json.loads((FORMATS / "replies.json").read_text())


@pytest.mark.parametrize("name", REPLIES)
def test_a_kept_folder_gives_its_recorded_reply(name):
    assert checksums.verify(FORMATS / name) == []
    with Predictor(FORMATS / name, dtype="float32", device="cpu") as predictor:
        reply = predictor.chat(ask("What is it?", IMAGES / "tiny.png"), greedy(REPLIES[name]))
    assert_recorded(reply, REPLIES[name])
