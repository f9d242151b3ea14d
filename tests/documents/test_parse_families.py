"""Each family, from its reply to the files."""

import hashlib
import itertools
import json

import pytest
from PIL import Image
from typer.testing import CliRunner

from fastdeploy_vl import CheckpointError, InputError, Predictor, SamplingParams, parse
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.inputs.builder import PromptBuilder
from fastdeploy_vl.models import registry
from fastdeploy_vl.models.dots_ocr import prompt as dots_prompt
from tests.documents.replaying import ending, pages_of, replaying, shaded, write_pdf
from tests.support import IMAGES, REAL_SMOLVLM, ask, checkpoint_of

LAYOUT = [
    {"bbox": [0, 0, 280, 14], "category": "Page-header", "text": "Tides | 12"},
    {"bbox": [14, 14, 266, 42], "category": "Title", "text": "# Tides"},
    {"bbox": [140, 70, 280, 140], "category": "Picture"},
    {"bbox": [14, 70, 126, 98], "category": "Formula", "text": "\\frac{a}{b}"},
    {"bbox": [14, 98, 126, 140], "category": "Text", "text": "High <script>alert(1)</script>"},
]
SMALL = {"device": "cpu", "num_threads": 1, "kv_cache_bytes": 16 << 20}


def test_dots_ocr_gives_markdown_pictures_and_boxes_in_the_callers_pixels(tmp_path):
    page, out = shaded((560, 280), "RGB"), tmp_path / "out"
    page.paste("red", (280, 140, 560, 280))
    page.save(source := tmp_path / "sea.png")
    with replaying(lambda _: json.dumps(LAYOUT)) as server:
        command = ["parse", "rednote-hilab/dots.ocr", str(source), "-o", str(out), "--server", server.url]
        command += ["--prompt", "Lay it out.", "--mm-processor-kwargs", '{"max_pixels": 39200}']
        assert CliRunner().invoke(app, command).exit_code == 0
        text = (out / "sea.md").read_text()
        assert CliRunner().invoke(app, [*command, "--draw", "--headers-footers"]).exit_code == 0
    [request] = server.requests
    assert (request.image.size, request.prompt) == ((280, 140), "<|img|><|imgpad|><|endofimg|>Lay it out.")
    assert request.body["mm_processor_kwargs"] == {"min_pixels": 3136, "max_pixels": 39200}
    assert text.startswith("# Tides\n\n![")
    assert "(sea_files/page-1-3.png)\n\n$$\n\\frac{a}{b}\n$$\n\nHigh" in text
    assert "<script" not in text
    assert "Tides | 12" in (out / "sea.md").read_text()
    saved = json.loads((out / "sea.json").read_text())
    assert (saved["version"], saved["family"]) == (1, "dots.ocr")
    assert [each["box"] for each in saved["pages"][0]["elements"]] == [
        [2 * value for value in each["bbox"]] for each in LAYOUT
    ]
    with Image.open(out / "sea_files/page-1-3.png") as picture:
        assert picture.getcolors() == [(280 * 140, (255, 0, 0))]
    with Image.open(out / saved["pages"][0]["drawing"]) as drawing:
        assert drawing.size == page.size


def test_a_cut_off_layout_keeps_its_whole_elements(tmp_path):
    with replaying(lambda _: [json.dumps(LAYOUT)[:-60], ending("length")]) as server:
        [document] = parse("dots.ocr", IMAGES / "page.png", tmp_path, server=server.url, prompt="Go.")
    assert "\\frac{a}{b}" in document.markdown.read_text()
    assert "cut off" in document.warnings[0]
    assert not document.errors


@pytest.mark.parametrize(
    ("task", "prompt", "reply", "expected"),
    [
        ("text", "OCR:", "Plain words.", "Plain words."),
        ("text", "OCR:", "So: <fcel>A<fcel>B<nl><fcel>1<fcel>2<nl>", "So:\n\n| A | B |"),
        ("table", "Table Recognition:", "<fcel>A<lcel><nl><fcel>b<fcel>c<nl>", 'colspan="2"'),
        ("table", "Table Recognition:", "<fcel>A<fcel>B<nl><fcel>1<fcel>2<nl>", "| 1 | 2 |"),
        ("formula", "Formula Recognition:", "\\[x^{2}\\]", "$$\nx^{2}\n$$"),
        ("chart", "Chart Recognition:", "Year | Ships\n1887 | 4", "| 1887 | 4 |"),
    ],
)
def test_paddleocr_vl_reads_one_region_by_task(tmp_path, task, prompt, reply, expected):
    source = write_pdf(tmp_path / "a.pdf", [100])
    with replaying(lambda _: reply) as server:
        [document] = parse("PaddleOCR-VL-0.9B", source, tmp_path, server=server.url, task=task)
    assert server.requests[0].prompt == prompt
    assert expected in document.markdown.read_text()
    assert pages_of(document)[0]["elements"][0]["box"] == [0, 0, 200, 400]


def test_an_endless_reply_is_stopped(tmp_path):
    endless = itertools.chain(["Sound. "], itertools.repeat("And so on. "))
    with replaying(lambda _: endless) as server:
        [document] = parse("model", IMAGES / "tiny.png", tmp_path, server=server.url)
    assert document.markdown.read_text().startswith("Sound. And so on.")
    assert len(document.markdown.read_text()) < 50
    assert document.warnings == ["page 1: the model repeated itself and was stopped"]


def test_a_served_family_comes_from_the_folder_or_the_name():
    names = [str(checkpoint_of("paddleocr-vl")), str(checkpoint_of("smolvlm")), "/srv/DotsOCR", "model"]
    assert [registry.served_recipe(name).name for name in names] == [
        "paddleocr-vl",
        "other",
        "dots.ocr",
        "other",
    ]


def test_the_layout_prompt_is_verified_cached_and_never_run(tmp_path, monkeypatch):
    original = tmp_path / "prompts.py"
    original.write_bytes(source := b'raise SystemExit\nmodes = {"prompt_layout_all_en": """Our\nown."""}\n')
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(dots_prompt, "URL", original.as_uri())
    with pytest.raises(CheckpointError, match="wrong SHA-256"):
        dots_prompt.layout_prompt()
    monkeypatch.setattr(dots_prompt, "SHA256", hashlib.sha256(source).hexdigest())
    with replaying(lambda _: json.dumps(LAYOUT)) as server:
        parse("dots.ocr", IMAGES / "tiny.png", tmp_path / "a", server=server.url)
        parse("dots.ocr", IMAGES / "tiny.png", tmp_path / "b", server=server.url, prompt_file=original)
    assert [request.prompt.rpartition(">")[2] for request in server.requests] == ["Our\nown."] * 2
    original.unlink()
    assert dots_prompt.layout_prompt() == "Our\nown."
    next((tmp_path / "cache/prompts").iterdir()).write_bytes(source.replace(b"Our", b"Bad"))
    with pytest.raises(CheckpointError, match="--prompt-file"):
        dots_prompt.layout_prompt()


def test_the_embedded_engine_gives_its_chat_reply_and_resumes(tmp_path, monkeypatch):
    folder, page = checkpoint_of("paddleocr-vl"), IMAGES / "page.png"
    [document] = parse(folder, page, tmp_path, max_tokens=6, predictor_options=SMALL)
    with Predictor(folder, **SMALL) as predictor:
        reply = predictor.chat(ask("OCR:", page), SamplingParams(temperature=0, max_tokens=6))
        assert pages_of(document)[0]["elements"][0]["text"] == reply.text.strip()
        monkeypatch.delattr(Engine, "submit")
        assert not parse(predictor, page, tmp_path, max_tokens=6)[0].errors
        with pytest.raises(InputError, match="num_threads"):
            parse(predictor, page, tmp_path, predictor_options=SMALL)
    quantized = SMALL | {"quantization": "wint8"}
    assert "submit" in parse(folder, page, tmp_path, max_tokens=6, predictor_options=quantized)[0].errors[0]


@pytest.mark.parametrize("size", [(1000, 700), (5, 5), (9000, 3), (333, 77)])
def test_dots_ocr_sees_the_size_that_is_sent(tmp_path, monkeypatch, size):
    sent, prepare = [], PromptBuilder.from_messages

    def watched(self, messages):
        image = messages[0]["content"][0]["image"]
        sent.append((self.processor.plan(image.size, self.options, 1).pixels, image.width * image.height))
        return prepare(self, messages)

    monkeypatch.setattr(PromptBuilder, "from_messages", watched)
    shaded(size).save(source := tmp_path / "a.png")
    with Predictor(checkpoint_of("dots-ocr"), **SMALL) as predictor:
        assert not parse(predictor, source, tmp_path, prompt="Go.", max_tokens=2)[0].errors
    [(seen, given)] = sent
    assert seen == given < 120_000  # the checkpoint's own limit holds, but for a sliver's one row


@pytest.mark.download
def test_the_real_smolvlm_transcribes_a_pdf(tmp_path):
    texts = [
        ["The harbour opened in 1887.", "Ships arrive every morning."],
        ["Second Chapter", "Coffee costs 12 dollars.", "Tea is cheaper in winter."],
    ]
    source = write_pdf(tmp_path / "report.pdf", [300, 300], texts=texts)
    options = {"do_image_splitting": False}
    [document] = parse(REAL_SMOLVLM, source, tmp_path, max_tokens=60, mm_processor_kwargs=options)
    pages = document.markdown.read_text().split("\n\n")
    assert [page.split() for page in pages] == [" ".join(lines).split() for lines in texts]
