import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_vl import CheckpointError, InputError
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.inputs.template import ChatTemplate
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from tests.support import checkpoint_of, copy_checkpoint, edit_json


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint(checkpoint_of("deepseek-vl2-mha"), {}, {}))


@given(text=st.text())
def test_text_survives_a_round_trip(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_special_tokens_are_read_and_no_bos_is_added(tokenizer):
    assert tokenizer.encode("<image><|ref|>") == [590, 591]
    assert tokenizer.decode([591, 100_000]) == "<|ref|>"
    assert tokenizer.id_of(tokenizer.roles["eos_token"]) == 1
    with pytest.raises(CheckpointError, match="lacks the token <none>"):
        tokenizer.id_of("<none>")


def test_stored_truncation_is_ignored(tokenizer, tmp_path):
    folder = copy_checkpoint("deepseek-vl2-mha", tmp_path)
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", lambda file: file.update(truncation=truncation))
    assert Tokenizer(Checkpoint(folder, {}, {})).encode("<image>" * 5) == [590] * 5


@pytest.mark.parametrize("text", [None, "", "{}"])
def test_a_missing_or_damaged_tokenizer(text, tmp_path):
    if text is not None:
        (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(Checkpoint(tmp_path, {}, {}))


def template_of(folder, source=None):
    if source is not None:
        (folder / "chat_template.jinja").write_bytes(source.encode())
    return ChatTemplate(Checkpoint(folder, {}, {}), {"eos_token": "</s>"})


def test_template_files_in_rising_precedence(tmp_path):
    with pytest.raises(CheckpointError, match="no chat template"):
        template_of(tmp_path)
    for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert template_of(tmp_path).render([]) == name
    assert template_of(tmp_path, "jinja").render([]) == "jinja"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ messages[0].content }}{{ eos_token }}{{ add_generation_prompt }}", "<{{ 1 }}></s>True"),
        ("\ufeff  {% for m in messages %}\r\na\r\n  {% break %}\r\n{% endfor %}\r\n", "a\n"),
        ("{{ strftime_now('%%') }}", "%"),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
    ],
)
def test_template_conventions(source, text, tmp_path):
    content = "<{{ 1 }}>" if ".content" in source else ""
    assert template_of(tmp_path, source).render([{"role": "user", "content": content}]) == text


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("{% if %}", CheckpointError, "is invalid"),
        ("{{ raise_exception('roles must alternate') }}", InputError, "roles must alternate"),
        ("{{ 'a' + messages }}", InputError, "refuses these messages"),
        ("{{ messages.append(1) }}", InputError, "unsafe"),
    ],
)
def test_template_failures(source, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        template_of(tmp_path, source).render([])
