"""FastDeploy's input processor, over a family's own."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastdeploy.engine.request import ImagePosition
from fastdeploy.input.text_processor import TextProcessor
from transformers import PreTrainedTokenizerFast

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.errors import InputError
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.messages import parse_messages
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import IMAGES_KEY, check_servable
from fastdeploy_vl.validation import brief, whole_number


class _Tokenizer(PreTrainedTokenizerFast):
    hidden_ids: frozenset[int] = frozenset()

    def decode_token(self, ids: Sequence[int], context: int, read: int) -> tuple[str, int, int]:
        """The text that ids[read:] add, or none while a character is incomplete, and the next offsets."""
        before, after = (
            self.backend_tokenizer.decode(
                [i for i in part if i >= 0 and i not in self.hidden_ids], skip_special_tokens=False
            )
            for part in (ids[context:read], ids[context:])
        )
        if len(after) <= len(before) or after.endswith("\ufffd"):
            return "", context, read
        return after[len(before) :], read, len(ids)


class InputProcessor(TextProcessor):
    """Prompts are ours. Sampling defaults, stop words and streaming are FastDeploy's."""

    def __init__(
        self,
        model_name_or_path: str,
        reasoning_parser_obj: Any = None,
        tool_parser_obj: Any = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        enable_mm_runtime: bool = True,
    ) -> None:
        family = open_family(model_name_or_path)
        check_servable(family.checkpoint)
        self._processor, self._vocab_size = family.processor(), family.decoder.vocab_size
        self._processor.options = self._processor.with_overrides(mm_processor_kwargs)
        self._processor.access = ImageAccess.from_environment()
        self._takes_images = enable_mm_runtime
        template = family.checkpoint.folder / "chat_template.jinja"  # which FastDeploy puts in every request
        self._own_template = read_text(template).split() if template.exists() else None
        super().__init__(model_name_or_path, "auto", reasoning_parser_obj, tool_parser_obj)
        self.eos_token_ids = sorted(self._processor.stop_ids)
        self.eos_token_id_len = len(self.eos_token_ids)

    def _load_tokenizer(self) -> _Tokenizer:
        """From ours, which has the tokens that the files may lack. The class they name tokenizes wrongly."""
        own = self._processor.tokenizer
        roles = {
            name: token
            for name, token in own.roles.items()
            if name in ("bos_token", "eos_token", "pad_token")
        }
        roles.setdefault("eos_token", own.decode([min(self._processor.stop_ids)]))
        roles.setdefault("pad_token", roles["eos_token"])
        tokenizer = _Tokenizer(tokenizer_object=own.backend, **roles)
        tokenizer.hidden_ids = own.special_ids - self._processor.kept_ids
        return tokenizer

    def process_request_dict(self, request: dict[str, Any], max_model_len: int, **options: Any) -> Any:
        completion = self._token_ids(request.get("completion_token_ids") or [])
        room = max_model_len - len(completion)  # the base method would cut a longer prompt
        prompt = self._prompt(request, room)
        if prompt.images and not self._takes_images:
            raise InputError("this server was started for text only")
        request["prompt_token_ids"] = list(prompt.token_ids)
        request["multimodal_data"] = None
        # With these keys alone the scheduler may cut through an image, and the prefix cache tells them apart.
        request["multimodal_inputs"] = (
            {
                IMAGES_KEY: prompt.images,
                "mm_positions": [
                    ImagePosition(image.start, image.end - image.start) for image in prompt.images
                ],
                "mm_hashes": [image.key.hex() for image in prompt.images],
                "num_input_image_tokens": sum(len(image.rows) for image in prompt.images),
            }
            if prompt.images
            else None
        )
        if request.get("top_p") is None:
            request["top_p"] = 1.0  # FastDeploy's default is 0.7
        return super().process_request_dict(request, max_model_len, **options)

    def _prompt(self, request: Mapping[str, Any], context: int) -> Prompt:
        processor, overrides = self._processor, request.get("mm_processor_kwargs")
        text, messages = request.get("prompt"), request.get("messages")
        ids = request.get("prompt_token_ids") or (text if isinstance(text, list) else None)
        if messages and not ids and not text:
            template = (request.get("chat_template_kwargs") or {}).get("chat_template")
            if request.get("tools") or (template and template.split() != self._own_template):
                raise InputError(
                    "tools and other chat templates are unsupported: the model's own format is used"
                )
            return processor.from_messages(messages, overrides, context)
        images = parse_messages(messages, processor.marker)[1] if messages else _listed_images(request)
        if ids:
            return processor.from_ids(self._token_ids(ids), images, overrides, context)
        if not isinstance(text, str):
            raise InputError("the request needs messages, a prompt or prompt_token_ids")
        return processor.from_text([text], images, overrides, context)

    def _token_ids(self, ids: Sequence[Any]) -> list[int]:
        """One outside the vocabulary would take the worker down."""
        return [whole_number("each token id", token, 0, self._vocab_size - 1) for token in ids]


def _listed_images(request: Mapping[str, Any]) -> list[Any]:
    data = request.get("multimodal_data") or {}
    if not isinstance(data, Mapping) or any(value for kind, value in data.items() if kind != "image"):
        raise InputError(f"multimodal_data takes only 'image', not {brief(data)}")
    images = data.get("image") or []
    return list(images) if isinstance(images, list | tuple) else [images]
