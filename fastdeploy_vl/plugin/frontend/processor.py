"""Implements FastDeploy's input processor on top of the model family's `Processor`.

Over HTTP the gate calls `admit` first, and FastDeploy's later call of `process_request_dict` only collects
the result from the exchange. The offline `fastdeploy.LLM` has no gate, so its requests are admitted in that
call. `context` is always a length in tokens.
"""

import copy
import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fastdeploy.engine.request import ImagePosition
from transformers import PreTrainedTokenizerFast

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.core.constraints import CONSTRAINT_FIELDS
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import boolean, brief
from fastdeploy_vl.decoding.rules import CompiledRules, RuledReply
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.builder import Caller, Overrides, PromptBuilder
from fastdeploy_vl.inputs.features import FeatureRules
from fastdeploy_vl.inputs.messages import parse_messages
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import check_servable
from fastdeploy_vl.plugin.frontend.exchange import CURRENT_EXCHANGE, Admitted, Exchange
from fastdeploy_vl.plugin.frontend.fields import reply_length, reply_rules, sampling_fields, token_ids
from fastdeploy_vl.plugin.frontend.replies import FollowedReply
from fastdeploy_vl.plugin.tasks import ENCODING_KEY, IMAGES_KEY, RULES_KEY, closing_token
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.protocol.requests import ending_of

# These fields have been dealt with once a request is admitted. FastDeploy must not act on them as well.
_HANDLED_FIELDS = (
    *CONSTRAINT_FIELDS,
    "guided_json_object",
    "guided_decoding",
    "stop",
    "stop_token_ids",
    "stop_seqs_len",
    "bad_words",
    "bad_words_token_ids",
    "messages",
    "prompt",
    "multimodal_data",
    "response_max_tokens",
    "reasoning_max_tokens",
)
_TOLERATED_TEMPLATE_OPTIONS = ("chat_template", "enable_thinking")


class _PartOfCharacter(str):
    """The name in logprobs of a token that is no whole character. FastDeploy encodes it for `bytes`."""

    data: bytes

    def __new__(cls, data: bytes) -> "_PartOfCharacter":
        escaped = "".join(f"\\x{byte:02x}" for byte in data)
        name = super().__new__(cls, f"bytes:{escaped}")
        name.data = data
        return name

    def encode(self, *_arguments: Any, **_options: Any) -> bytes:
        return self.data


class InputProcessor:
    """Makes prompts and text. It has the methods that FastDeploy calls on its own processors."""

    def __init__(
        self,
        model_name_or_path: str,
        reasoning_parser_obj: Any = None,
        tool_parser_obj: Any = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        enable_mm_runtime: bool = True,
    ) -> None:
        if reasoning_parser_obj or tool_parser_obj:
            raise InputError("this model neither reasons nor calls tools: start it without their parsers")
        family = open_family(model_name_or_path)
        check_servable(family.checkpoint)
        self.checkpoint = family.checkpoint
        self.limits = ServerLimits.from_environment()
        self.vocab_size = family.decoder.vocab_size
        self.encoder_identity = functools.cache(family.encoder_identity)  # The first call may hash the tower.
        self._hidden = family.decoder.hidden
        self._processor = family.processor()
        self.id_of = self._processor.tokenizer.id_of
        self.image_options = self._processor.options.overridden(mm_processor_kwargs)
        self._access = ImageAccess.from_environment()
        self._takes_images = enable_mm_runtime
        self._offline_replies: dict[str, FollowedReply] = {}  # These belong to `fastdeploy.LLM`, by id.

        # FastDeploy puts this file's text into every request.
        template = family.checkpoint.folder / "chat_template.jinja"
        self._own_template = read_text(template).split() if template.exists() else None

        # FastDeploy reads these.
        self.tokenizer = _transformers_tokenizer(self._processor)
        self.pad_token_id = self.tokenizer.pad_token_id
        # This id lies outside the vocabulary, so our rules decide where a reply ends. See `plugin.tasks`.
        self.eos_token_ids = [closing_token(self.vocab_size)]
        self.eos_token_id_len = len(self.eos_token_ids)

    def get_mm_max_tokens_per_item(self, _context: int) -> None:
        """Gives no figure, since our runner profiles the largest image itself."""

    def admit(
        self, request: Mapping[str, Any], context: int, exchange: Exchange, like: Admitted | None = None
    ) -> Admitted:
        """Turns a request into a task. This does all that can fail or take long, and may run on any thread.

        `like` is an admitted request that differs only in its prompt, and whose rules are reused.
        """
        fields = {name: value for name, value in request.items() if value is not None}
        sampling = sampling_fields(fields, self.vocab_size)
        reply_start = token_ids(
            "completion_token_ids", fields.get("completion_token_ids", ()), self.vocab_size
        )
        prompt = self._prompt(fields, context - len(reply_start), exchange.cache_scope)
        if prompt.images and not self._takes_images:
            raise InputError("this server was started for text only")
        ids = prompt.token_ids + reply_start
        max_tokens = reply_length(fields, context - len(ids))

        if like:
            compiled = like.rules
        else:
            rules = reply_rules(fields, self._processor, self.vocab_size)
            compiled = CompiledRules(rules, self._processor)
        compiled.rules.check_room(max_tokens)
        processors_arguments = dict(fields.get("logits_processors_args", {}))
        processors_arguments.pop("logit_bias", None)
        processors_arguments[RULES_KEY] = asdict(compiled.rules)

        if fields.get("logprobs", False) is not False:
            self._processor.token_bytes(0)  # The first call is slow, so it is not left to the event loop.
        # No further image is decoded once the client has left.
        images = tuple(image.decoded() for image in prompt.images if not exchange.abandoned)
        task = sampling | {
            "prompt_token_ids": ids,
            "multimodal_inputs": _multimodal_inputs(images, prompt.cache_scope),
            "eos_token_ids": self.eos_token_ids,
            "max_tokens": max_tokens,
            "min_tokens": 0,  # The rules enforce the request's own minimum.
            "logits_processors_args": processors_arguments,
        }
        return Admitted(task, compiled)

    def builder(self, overrides: Overrides, context: int, cache_scope: bytes) -> PromptBuilder:
        caller = Caller(self._access, self.limits.max_image_pixels, cache_scope)
        features = FeatureRules(self._hidden, lambda identity: identity == self.encoder_identity())
        return PromptBuilder(
            self._processor, self.image_options.overridden(overrides), context, caller, features
        )

    def admit_encoding(self, forms: Sequence[PromptImage], file: str, exchange: Exchange) -> Admitted:
        """Admits a dummy request for one token, which makes the worker write an image's features to `file`.

        `forms` has the image as it is prepared by itself and, if that differs, as it is among many images.
        """
        if not self._takes_images:
            raise InputError("this server was started for text only")
        admitted = self.admit({"prompt_token_ids": [0], "max_tokens": 1}, context=2, exchange=exchange)
        inputs = _multimodal_inputs((), exchange.cache_scope + b"encoding")
        inputs[ENCODING_KEY] = ([form.decoded() for form in forms], file)
        admitted.task["multimodal_inputs"] = inputs
        return admitted

    def process_request_dict(self, request: dict[str, Any], max_model_len: int, **_options: Any) -> Any:
        """Turns a request into the scheduler's task. FastDeploy's server wants it changed in place."""
        exchange = CURRENT_EXCHANGE.get()
        if exchange:
            admitted = exchange.prompts.pop(0)
            # A prompt's id ends in its number. A reply's ends in its index among the choices of all prompts.
            name, _, prompt_number = request["request_id"].rpartition("_")
            choices = request.get("n", 1)
            for choice in range(choices):
                number = int(prompt_number) * choices + choice
                exchange.replies[f"{name}_{number}"] = self._follow(admitted)
        else:
            admitted = self._admit_offline(request, max_model_len)
            request = dict(request)
        for name in _HANDLED_FIELDS:
            request.pop(name, None)
        request.update(admitted.task)
        return request

    def process_response_dict(self, response_dict: dict[str, Any], **options: Any) -> dict[str, Any]:
        """Fills in an output's text. Over HTTP the exchange has done that already."""
        if CURRENT_EXCHANGE.get():
            return response_dict
        name = response_dict["request_id"]
        reply = self._offline_replies[name]
        if response_dict["finished"]:
            del self._offline_replies[name]
        reply.read(response_dict, stream=options.get("stream", True))
        return response_dict

    process_response_dict_streaming = process_response_dict

    def process_request(self, request: Any, max_model_len: int, **options: Any) -> Any:
        """Does what `process_request_dict` does, for a `fastdeploy.LLM` that passes a `Request` object."""
        names = ("request_id", "prompt_token_ids", "tools", *_HANDLED_FIELDS)
        fields = {name: request.get(name) for name in names}
        fields |= asdict(request.sampling_params)
        fields["chat_template_kwargs"] = options.get("chat_template_kwargs")
        admitted = self._admit_offline(fields, max_model_len)
        # All of a call's requests share the caller's object.
        request.sampling_params = copy.copy(request.sampling_params)
        cleared = dict.fromkeys(_HANDLED_FIELDS)
        for name, value in (cleared | admitted.task).items():
            request.set(name, value)
        return request

    def process_response(self, result: Any, **_options: Any) -> Any:
        """Does what `process_response_dict` does, for a whole reply in a `RequestOutput` object."""
        # These lists are cut in place.
        content = {"token_ids": result.outputs.token_ids, "top_logprobs": result.outputs.top_logprobs}
        output = {"request_id": result.request_id, "finished": result.finished, "outputs": content}
        self.process_response_dict(output, stream=False)
        result.outputs.text = content["text"]
        return result

    def _admit_offline(self, request: Mapping[str, Any], context: int) -> Admitted:
        """Admits a request of `fastdeploy.LLM`, which has no exchange, and begins to follow its reply."""
        # FastDeploy's SamplingParams fills these in, so they do not show that sampling was asked for.
        asked = {"seed": None, "top_k": request.get("top_k") or None, "min_p": request.get("min_p") or None}
        admitted = self.admit({**request, **asked}, context, Exchange())
        self._offline_replies[request["request_id"]] = self._follow(admitted)
        return admitted

    def _follow(self, admitted: Admitted) -> FollowedReply:
        """Returns the object that turns one reply's tokens into text, and sees where its rules end it."""
        reply = RuledReply(admitted.rules, admitted.task["max_tokens"])
        return FollowedReply(reply, self.vocab_size, end_token=min(self._processor.stop_ids))

    def process_logprob_response(self, token_ids: list[int], **_options: Any) -> str:
        data = b"".join(map(self._processor.token_bytes, token_ids))
        text = data.decode(errors="replace")
        return _PartOfCharacter(data) if "\ufffd" in text else text

    def _prompt(self, fields: Mapping[str, Any], context: int, cache_scope: bytes) -> Prompt:
        """Builds the prompt from the first that the request has: token ids, a text, or messages."""
        builder = self.builder(fields.get("mm_processor_kwargs"), context, cache_scope)
        prompt = fields.get("prompt")
        messages = fields.get("messages")
        ids = fields.get("prompt_token_ids")
        if not ids and isinstance(prompt, list):
            ids = prompt
        if messages:
            turns, images = parse_messages(messages, self._processor.marker)
        else:
            turns = []
            images = _listed_images(fields)
        self.limits.check_image_count(len(images))

        if ids:
            return builder.from_ids(token_ids("the token ids", ids, self.vocab_size), images)
        if isinstance(prompt, str):
            add_bos = boolean("add_special_tokens", fields.get("add_special_tokens", True))
            return builder.from_text([prompt], images, add_bos=add_bos)
        if not turns:
            raise InputError("the request needs messages, a prompt or prompt_token_ids")
        self._check_own_format(fields)
        return builder.from_messages(messages or (), ending_of(fields))

    def _check_own_format(self, fields: Mapping[str, Any]) -> None:
        """Rejects the fields that ask for another chat format than the model's own."""
        options = fields.get("chat_template_kwargs", {})
        template = fields.get("chat_template") or options.get("chat_template")
        has_other_template = bool(template) and str(template).split() != self._own_template
        others = {name: value for name, value in options.items() if name not in _TOLERATED_TEMPLATE_OPTIONS}
        has_other_options = others not in ({}, {"add_generation_prompt": True})
        if fields.get("tools") or has_other_template or has_other_options:
            raise InputError(
                "the model's own format is used: tools, other chat templates and their options are not"
            )


def _transformers_tokenizer(processor: Processor[Any]) -> PreTrainedTokenizerFast:
    """Wraps our tokenizer. The checkpoint's files may lack tokens, or name a class that tokenizes wrongly."""
    own = processor.tokenizer
    roles = {name: own.roles[name] for name in ("bos_token", "eos_token", "pad_token") if name in own.roles}
    roles.setdefault("eos_token", own.decode([min(processor.stop_ids)]))
    roles.setdefault("pad_token", roles["eos_token"])
    return PreTrainedTokenizerFast(tokenizer_object=own.backend, **roles)


def _multimodal_inputs(images: Sequence[PromptImage], cache_scope: bytes) -> dict[str, Any]:
    """Describes a prompt's images to FastDeploy's scheduler.

    With these keys alone the scheduler may cut through an image, and the prefix cache tells images apart.
    """
    positions = []
    hashes = []
    if cache_scope:
        # That cache knows no scopes. So a scope enters its hashes as if it were an image on the first token.
        positions.append(ImagePosition(0, 1))
        hashes.append(hashlib.sha256(cache_scope).hexdigest())
    for image in images:
        positions.append(ImagePosition(image.start, image.end - image.start))
        hashes.append(image.key.hex())
    if not positions:
        return {}  # The scheduler may fail on None.
    return {
        IMAGES_KEY: images,
        "mm_positions": positions,
        "mm_hashes": hashes,
        "num_input_image_tokens": sum(len(image.rows) for image in images),
    }


def _listed_images(fields: Mapping[str, Any]) -> list[Any]:
    """Returns the images in `multimodal_data`, which may hold one image or several."""
    data = fields.get("multimodal_data") or {}
    if not isinstance(data, Mapping) or any(value for kind, value in data.items() if kind != "image"):
        raise InputError(f"multimodal_data takes only 'image', not {brief(data)}")
    images = data.get("image") or []
    return list(images) if isinstance(images, list | tuple) else [images]
