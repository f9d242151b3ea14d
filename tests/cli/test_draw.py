"""`chat --draw`."""

import pytest
from PIL import Image, ImageColor
from typer.testing import CliRunner

from fastdeploy_vl import InputError
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.documents.export.drawing import COLOURS
from tests.documents.scripted import script_replies
from tests.support import IMAGES, checkpoint_of

REPLY = "<|ref|>cat<|/ref|><|det|>[[500, 500, 999, 999], [1, 2]]<|/det|>"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (200, 100), "white").save("in.png")
    (tmp_path / "folder.png").mkdir()


def chat(*arguments, stdin=None):
    return CliRunner().invoke(app, ["chat", *map(str, arguments)], stdin, catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "stdin"), [(["Find it", "-i", "in.png"], None), ([], "/image in.png\nFind it\n")]
)
def test_draws_the_good_boxes_on_the_last_image(monkeypatch, arguments, stdin):
    script_replies(monkeypatch, REPLY)
    model = checkpoint_of("deepseek-vl2-mha")
    result = chat(model, "-i", IMAGES / "tiny.png", *arguments, "--draw", "out.png", stdin=stdin)
    assert result.stdout == REPLY + "\n"
    assert "warning: 'cat': '[1, 2]' is not four whole numbers" in result.stderr
    assert "(drew 1 box in out.png)" in result.stderr
    with Image.open("out.png") as drawn:
        assert drawn.size == (200, 100)
        assert [drawn.getpixel((x, 75)) for x in (99, 100)] == [(255,) * 3, ImageColor.getrgb(COLOURS[0])]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--draw out.png", "needs an --image"),
        ("-i in.png --draw out.txt", "must end in"),
        ("-i in.png --draw missing/out.png", "no folder missing"),
        ("-i in.png --draw folder.png", "is a folder"),
        ("-i in.png --draw folder.png/../in.png", "overwrite an input"),
        ("-i in.png --draw out.png --skip-special-tokens", "needs the markers"),
    ],
)
def test_mistakes_fail_before_the_model_loads(flags, complaint):
    with pytest.raises(InputError, match=complaint):
        chat("./no-such-model", "Hi", *flags.split())
