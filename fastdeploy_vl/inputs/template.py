"""A checkpoint's Jinja chat template, run in a sandbox with transformers' conventions."""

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
        source = _GENERATION_TAG.sub(r"\1with", _source(checkpoint))
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template of {checkpoint.folder} is invalid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], open_reply: bool = True) -> str:
        try:
            prompt = self._template.render(messages=messages, add_generation_prompt=open_reply)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None
        found = 0  # each search goes on from the last, so that a long conversation takes linear time
        for index, message in enumerate(messages):
            content = message["content"]
            texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
            for text in map(str.strip, texts):
                if (found := prompt.find(text, found)) < 0 and (found := prompt.find(text)) < 0:
                    raise InputError(
                        f"messages[{index}]: the model's chat template would drop this {message['role']} text"
                    )
        return prompt


def with_parts(turn: Turn) -> dict[str, Any]:
    """A turn as multimodal templates expect it."""
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in turn.parts or [""]
    ]
    return {"role": turn.role, "content": parts}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _source(checkpoint: Checkpoint) -> str:
    """The processor's template comes before the tokenizer's, which may know nothing of images."""
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return read_text(path)
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if isinstance(source := checkpoint.json(name).get("chat_template"), str):
            return source
    raise CheckpointError(f"{checkpoint.folder} has no chat template")
