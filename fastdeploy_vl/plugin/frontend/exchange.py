"""Holds what belongs to one HTTP request while FastDeploy answers it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.reply import FinishReason
from fastdeploy_vl.decoding.rules import CompiledRules
from fastdeploy_vl.inputs.prompt import PromptImage
from fastdeploy_vl.plugin.frontend.replies import FollowedReply
from fastdeploy_vl.plugin.tasks import IMAGES_KEY
from fastdeploy_vl.protocol.errors import ApiError

# A listener gets the new text, the finish reason if the reply has ended, and the new tokens' logprobs if any.
Listener = Callable[[str, FinishReason | None, list[float]], None]


@dataclass(frozen=True)
class Admitted:
    """A prompt that has passed every check."""

    task: dict[str, Any]  # These are the keys of FastDeploy's request that we decide.
    rules: CompiledRules

    @property
    def images(self) -> Sequence[PromptImage]:
        images: Sequence[PromptImage] = self.task["multimodal_inputs"].get(IMAGES_KEY, ())
        return images


@dataclass
class Exchange:
    """The state of one request, which the gate, the processor and the response share."""

    cache_scope: bytes = b""  # This has the request's API key, where there are several, and its `cache_salt`.
    stream: bool = False
    choices: int = 1  # Each prompt gets this many replies.
    listener: Listener | None = None
    prompts: list[Admitted] = field(default_factory=list)  # FastDeploy has yet to ask for these.
    replies: dict[str, FollowedReply] = field(default_factory=dict)  # These are unfinished, by id.
    stopped_at_limit: set[int] = field(default_factory=set)  # These choices' finish reason needs correcting.
    failure: Exception | None = None  # The client gets this in place of whatever FastDeploy sends.
    abandoned: bool = False  # The client left while the request was being admitted.

    def read(self, outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Gives the scheduler's outputs that FastDeploy's handler is to see, with their text."""
        wanted = []
        for output in outputs:
            # After a reply's end come the closing token, and perhaps one that was sampled meanwhile.
            if output["request_id"] not in self.replies:
                continue
            try:
                self._read(output)
            except (FastDeployVLError, ApiError) as error:
                self.failure = error
                break
            wanted.append(output)
        return wanted

    def _read(self, output: dict[str, Any]) -> None:
        name = output["request_id"]
        followed = self.replies[name]
        if output.get("error_code", 200) != 200:
            del self.replies[name]
            message = str(output.get("error_msg"))
            if "PD Error" in message:
                return  # A disaggregated server gives this as a finish reason, for its router to retry.
            if "paused" in message:
                raise ApiError(503, "the operator has paused the engine")
            raise ApiError(500, f"FastDeploy's engine failed: {message}")

        if output["finished"]:
            del self.replies[name]  # It needs no abort, even if reading it fails.
        text = followed.read(output, stream=self.stream)
        # Reading marks the output as finished when one of our rules, such as a stop string, ends the reply.
        if output["finished"]:
            self.replies.pop(name, None)
        if followed.stopped_at_limit:
            choice_index = int(name.rpartition("_")[2])
            self.stopped_at_limit.add(choice_index)
        if self.listener:
            self.listener(text, followed.reply.finish_reason, _sampled_logprobs(output))


CURRENT_EXCHANGE: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


def _sampled_logprobs(output: dict[str, Any]) -> list[float]:
    top_logprobs = output["outputs"].get("top_logprobs")
    if not top_logprobs:
        return []
    _ids, logprobs, _ranks = top_logprobs
    return [row[0] for row in logprobs]  # Each row begins with the token that was sampled.
