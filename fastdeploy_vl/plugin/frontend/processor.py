"""FastDeploy's input processor, over a family's own."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fastdeploy.engine.request import ImagePosition
from fastdeploy.input.text_processor import TextProcessor
from transformers import PreTrainedTokenizerFast

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.core.constraints import CONSTRAINT_FIELDS
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import boolean, brief
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.inputs.builder import Caller, Overrides, PromptBuilder
from fastdeploy_vl.inputs.features import FeatureRules
from fastdeploy_vl.inputs.messages import parse_messages
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import ENCODING_KEY, IMAGES_KEY, check_servable
from fastdeploy_vl.plugin.frontend.exchange import CURRENT_EXCHANGE, Admitted, Exchange
from fastdeploy_vl.plugin.frontend.fields import reply_length, reply_rules, sampling_fields, token_ids
from fastdeploy_vl.plugin.replies import RULES_KEY, RuledReply
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.protocol.requests import ending_of

# What has been dealt with once a request is admitted. FastDeploy must not act on it as well.
_SPENT = (
    *CONSTRAINT_FIELDS,
    *(
        "guided_json_object",
        "guided_decoding",
        "stop",
        "stop_token_ids",
        "stop_seqs_len",
        "bad_words",
        "bad_words_token_ids",
    ),
    *("messages", "prompt", "multimodal_data", "response_max_tokens", "reasoning_max_tokens"),
)
_IDLE_TEMPLATE_OPTIONS = ("chat_template", "enable_thinking")


class _PartOfCharacter(str):
    """A token's name in logprobs. FastDeploy encodes the name to get its `bytes`."""

    data: bytes

    def __new__(cls, data: bytes) -> "_PartOfCharacter":
        name = super().__new__(cls, "bytes:" + "".join(f"\\x{byte:02x}" for byte in data))
        name.data = data
        return name

    def encode(self, *_arguments: Any, **_options: Any) -> bytes:
        return self.data


class InputProcessor(TextProcessor):
    """Prompts, the defaults of sampling, stops and text are ours."""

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
        self.limits, self._hidden = ServerLimits.from_environment(), family.decoder.hidden
        self.encoder_identity = functools.cache(family.encoder_identity)  # the first call may hash the tower
        self._processor, self.vocab_size = family.processor(), family.decoder.vocab_size
        self._options = self._processor.options.overridden(mm_processor_kwargs)
        self._access, self._takes_images = ImageAccess.from_environment(), enable_mm_runtime
        template = family.checkpoint.folder / "chat_template.jinja"  # which FastDeploy puts in every request
        self._own_template = read_text(template).split() if template.exists() else None
        self._offline = Exchange()  # for `fastdeploy.LLM`
        super().__init__(model_name_or_path)
        self.eos_token_ids = sorted(self._processor.stop_ids)
        self.eos_token_id_len = len(self.eos_token_ids)

    def _load_tokenizer(self) -> PreTrainedTokenizerFast:
        """From ours, which has the tokens that the files may lack. The class they name tokenizes wrongly."""
        own = self._processor.tokenizer
        roles = {
            name: token
            for name, token in own.roles.items()
            if name in ("bos_token", "eos_token", "pad_token")
        }
        roles.setdefault("eos_token", own.decode([min(self._processor.stop_ids)]))
        roles.setdefault("pad_token", roles["eos_token"])
        return PreTrainedTokenizerFast(tokenizer_object=own.backend, **roles)

    def admit(
        self, request: Mapping[str, Any], context: int, exchange: Exchange, like: Admitted | None = None
    ) -> Admitted:
        """All that can fail or take long, on any thread. `like` differs only in its prompt."""
        fields = {name: value for name, value in request.items() if value is not None}
        sampling = sampling_fields(fields, self.vocab_size)
        begun = token_ids("completion_token_ids", fields.get("completion_token_ids", ()), self.vocab_size)
        prompt = self._prompt(fields, context - len(begun), exchange.cache_scope)
        if prompt.images and not self._takes_images:
            raise InputError("this server was started for text only")
        ids = prompt.token_ids + begun
        length = reply_length(fields, context - len(ids))
        rules = like.rules if like else reply_rules(fields, self._processor.tokenizer, self.vocab_size)
        if rules.min_tokens > length:
            raise InputError(f"min_tokens is more than the {length} tokens that the reply may have")
        others = {
            name: value
            for name, value in fields.get("logits_processors_args", {}).items()
            if name not in ("logit_bias", RULES_KEY)
        }
        task = sampling | {
            "prompt_token_ids": ids,
            "eos_token_ids": self.eos_token_ids,
            "max_tokens": length,
            "min_tokens": min(rules.min_tokens, 1, length - 1),
            "logits_processors_args": others | ({RULES_KEY: asdict(rules)} if rules.steer else {}),
        }
        grammar = like.grammar if like else rules.compile_grammar(self._processor)
        if fields.get("logprobs", False) is not False:
            self._processor.token_bytes(0)  # slow at first, so not left to the event loop
        images = tuple(image.decoded() for image in prompt.images if not exchange.abandoned)
        task["multimodal_inputs"] = _multimodal_inputs(images, prompt.cache_scope)
        return Admitted(task, rules, grammar)

    def builder(self, overrides: Overrides, context: int, cache_scope: bytes) -> PromptBuilder:
        caller = Caller(self._access, self.limits.max_image_pixels, cache_scope)
        features = FeatureRules(self._hidden, lambda identity: identity == self.encoder_identity())
        return PromptBuilder(self._processor, self._options.overridden(overrides), context, caller, features)

    def admit_encoding(self, forms: Sequence[PromptImage], file: str, exchange: Exchange) -> Admitted:
        """A request for one token, with which the worker also writes these images' features to `file`."""
        if not self._takes_images:
            raise InputError("this server was started for text only")
        admitted = self.admit({"prompt_token_ids": [0], "max_tokens": 1}, 2, exchange)
        inputs = _multimodal_inputs((), exchange.cache_scope + b"encoding") or {}
        admitted.task["multimodal_inputs"] = inputs | {
            ENCODING_KEY: ([form.decoded() for form in forms], file)
        }
        return admitted

    def process_request_dict(self, request: dict[str, Any], max_model_len: int, **_options: Any) -> Any:
        """Over HTTP the gate has admitted it, and FastDeploy wants it changed in place."""
        if exchange := CURRENT_EXCHANGE.get():
            admitted = exchange.prompts.pop(0)
            name, _, number = request["request_id"].rpartition("_")
            choices = request.get("n", 1)
            ids = [f"{name}_{int(number) * choices + choice}" for choice in range(choices)]
        else:
            # FastDeploy's SamplingParams fills these in, so they do not show that sampling was asked for.
            asked = {"seed": None} | {name: request.get(name) or None for name in ("top_k", "min_p")}
            exchange, request = self._offline, dict(request)
            admitted = self.admit(request | asked, max_model_len, exchange)
            ids = [request["request_id"]]
        for name in _SPENT:
            request.pop(name, None)
        request.update(admitted.task)
        for name in ids:
            reply = RuledReply(admitted.rules, self._processor, admitted.grammar and admitted.grammar.copy())
            exchange.replies[name] = reply, request["max_tokens"]
        return request

    def process_response_dict(self, response_dict: dict[str, Any], **options: Any) -> dict[str, Any]:
        """Fills in the new text when streaming, and otherwise all of it at the end."""
        exchange, response = CURRENT_EXCHANGE.get() or self._offline, response_dict
        interrupted = response.get("error_msg")
        if response.get("error_code", 200) != 200:
            if not any(word in str(interrupted) for word in ("Aborted", "PD Error")):  # finish reasons
                status = 503 if "paused" in str(interrupted) else 500
                self._fail(exchange, ApiError(status, f"FastDeploy's engine failed: {interrupted}"))
            return response
        (reply, length), outputs = exchange.replies[response["request_id"]], response["outputs"]
        text = "".join(map(reply.add, outputs["token_ids"]))
        if response["finished"]:
            del exchange.replies[response["request_id"]]
            rest = reply.flush()
            text = text + rest if options.get("stream", True) else reply.text
            if len(reply.token_ids) < length and not interrupted:
                try:
                    reply.check_complete()
                except InputError as error:
                    self._fail(exchange, error)
        outputs.update(text=text, completion_tokens=text, skipped=False, tool_calls=None)
        if options.get("stream", True):
            outputs["reasoning_content"] = ""
        return response

    process_response_dict_streaming = process_response_dict

    def process_logprob_response(self, token_ids: list[int], **_options: Any) -> str:
        data = b"".join(map(self._processor.token_bytes, token_ids))
        text = data.decode(errors="replace")
        return _PartOfCharacter(data) if "\ufffd" in text else text

    def _fail(self, exchange: Exchange, error: Exception) -> None:
        """FastDeploy's server would answer with a traceback, or with an empty reply. The gate does better."""
        if exchange is self._offline:
            raise error
        exchange.failure = error

    def _prompt(self, fields: Mapping[str, Any], context: int, cache_scope: bytes) -> Prompt:
        builder = self.builder(fields.get("mm_processor_kwargs"), context, cache_scope)
        text, messages = fields.get("prompt"), fields.get("messages")
        ids = fields.get("prompt_token_ids") or (text if isinstance(text, list) else None)
        turns, images = (
            parse_messages(messages, self._processor.marker) if messages else ([], _listed_images(fields))
        )
        self.limits.check_image_count(len(images))
        if ids:
            return builder.from_ids(token_ids("the token ids", ids, self.vocab_size), images)
        if isinstance(text, str):
            return builder.from_text(
                [text], images, add_bos=boolean("add_special_tokens", fields.get("add_special_tokens", True))
            )
        if not turns:
            raise InputError("the request needs messages, a prompt or prompt_token_ids")
        self._check_own_format(fields)
        return builder.from_messages(messages or (), ending_of(fields))

    def _check_own_format(self, fields: Mapping[str, Any]) -> None:
        options = fields.get("chat_template_kwargs", {})
        template = fields.get("chat_template") or options.get("chat_template")
        others = {name: value for name, value in options.items() if name not in _IDLE_TEMPLATE_OPTIONS}
        if (
            fields.get("tools")
            or (template and str(template).split() != self._own_template)
            or others not in ({}, {"add_generation_prompt": True})
        ):
            raise InputError(
                "the model's own format is used: tools, other chat templates and their options are not"
            )


def _multimodal_inputs(images: Sequence[PromptImage], cache_scope: bytes) -> dict[str, Any] | None:
    """With these keys alone the scheduler may cut through an image, and the prefix cache tells them apart.

    That cache knows no scopes. So one enters its hashes as if it were an image on the first token.
    """
    marks = [(0, 1, hashlib.sha256(cache_scope).digest())] if cache_scope else []
    if not (marks := marks + [(image.start, image.end - image.start, image.key) for image in images]):
        return None
    return {
        IMAGES_KEY: images,
        "mm_positions": [ImagePosition(start, length) for start, length, _ in marks],
        "mm_hashes": [key.hex() for *_, key in marks],
        "num_input_image_tokens": sum(len(image.rows) for image in images),
    }


def _listed_images(fields: Mapping[str, Any]) -> list[Any]:
    data = fields.get("multimodal_data") or {}
    if not isinstance(data, Mapping) or any(value for kind, value in data.items() if kind != "image"):
        raise InputError(f"multimodal_data takes only 'image', not {brief(data)}")
    images = data.get("image") or []
    return list(images) if isinstance(images, list | tuple) else [images]
