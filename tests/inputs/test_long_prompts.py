"""Refusing a long prompt costs no more than a context's worth of work."""

import pytest

from fastdeploy_vl import InputError
from fastdeploy_vl.inputs.template import ChatTemplate
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.models.registry import open_family
from tests.support import ask, checkpoint_of, prompts_of


def conversation(turns, text="line {}"):
    return [{"role": ("user", "assistant")[n % 2], "content": text.format(n)} for n in range(turns)]


@pytest.mark.parametrize("fixture", ["dots-ocr", "deepseek-vl2-mha", "smolvlm"])
@pytest.mark.parametrize(
    "messages",
    [
        ask("The quick brown fox. " * 45_000),
        ask("鳥" * 900_000),
        ask("x" * 9_000_000),
        conversation(4001, "{:0200}"),
        conversation(60_001),
    ],
    ids=["words", "one word", "beyond any tokens", "long turns", "many turns"],
)
def test_only_a_beginning_is_tokenized(monkeypatch, fixture, messages):
    processor, lengths, encode = open_family(checkpoint_of(fixture)).processor(), [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    with pytest.raises(InputError, match="too long"):
        prompts_of(processor, context=8192).from_messages(messages)
    assert sum(lengths) <= 1 << 16


def test_a_long_text_that_just_fits_is_tokenized_whole():
    processor = open_family(checkpoint_of("dots-ocr")).processor()
    ids = processor.tokenizer.encode(text := "the weather, 12 dogs.\n\n" * 12_000)
    assert prompts_of(processor, context=len(ids) + 1).from_text([text], []).token_ids == ids


def test_the_template_s_check_reads_a_conversation_once(monkeypatch):
    searched = []

    class Text(str):
        def find(self, text, start=0):
            found = super().find(text, start)
            searched.append(found - start)
            return found

    template = ChatTemplate(open_family(checkpoint_of("dots-ocr")).checkpoint, {})
    render = template._template.render
    monkeypatch.setattr(template._template, "render", lambda **values: Text(render(**values)))
    assert len(template.render(conversation(2001))) >= sum(searched) > 0


def test_a_processor_cannot_be_changed():
    processor = open_family(checkpoint_of("smolvlm")).processor()
    with pytest.raises(AttributeError, match="cannot be changed"):
        processor.options = processor.options.overridden({"do_image_splitting": False})
