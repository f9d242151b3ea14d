"""Runs a checkpoint's Jinja chat template in a sandbox, with transformers' conventions."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.inputs.messages import Turn

# Templates made for training mark the answers with a block that changes no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        source = _GENERATION_TAG.sub(r"\1with", _read_template(checkpoint))
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template of {checkpoint.folder} is invalid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], open_reply: bool = True) -> str:
        """Returns the conversation as a prompt. Rejects messages whose text the template would drop."""
        try:
            prompt = self._template.render(messages=messages, add_generation_prompt=open_reply)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None
        _check_no_text_dropped(messages, prompt)
        return prompt


def _check_no_text_dropped(messages: Sequence[Mapping[str, Any]], prompt: str) -> None:
    position = 0  # Each search goes on from the last, so that a long conversation takes linear time.
    for index, message in enumerate(messages):
        for text in _stripped_texts(message["content"]):
            position = prompt.find(text, position)
            if position < 0:
                position = prompt.find(text)
            if position < 0:
                raise InputError(
                    f"messages[{index}]: the model's chat template would drop this {message['role']} text"
                )


def _stripped_texts(content: str | Sequence[Mapping[str, Any]]) -> list[str]:
    if isinstance(content, str):
        return [content.strip()]
    return [part.get("text", "").strip() for part in content]


def as_template_message(turn: Turn) -> dict[str, Any]:
    """Returns a turn as multimodal templates expect it, with a list of at least one part."""
    content = []
    for part in turn.parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            content.append({"type": "image"})
    if not content:
        content.append({"type": "text", "text": ""})
    return {"role": turn.role, "content": content}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _read_template(checkpoint: Checkpoint) -> str:
    """Returns the processor's template, or else the tokenizer's, which may know nothing of images."""
    path = checkpoint.folder / "chat_template.jinja"
    if path.exists():
        return read_text(path)
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        source = checkpoint.json(name).get("chat_template")
        if isinstance(source, str):
            return source
    raise CheckpointError(f"{checkpoint.folder} has no chat template")
