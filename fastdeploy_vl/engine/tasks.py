"""What a request can ask for: a reply, the likelihood of a given one, or images' features."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import FLOAT32, Array
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import FinishReason, Piece, Reply, Timings
from fastdeploy_vl.decoding.rules import CompiledRules, ReplyRules, RuledReply
from fastdeploy_vl.engine.drafts import Guesser, Source
from fastdeploy_vl.engine.request import Draw, Job, Request, Sample
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.ops.sampling import ADJUSTMENT, RowSettings

_MAX_PREDICTED, _MAX_SEARCHED = 100_000, 16_384  # characters of a prediction, and tokens of a prompt


class ReplyPlan:
    """What a job's choices share. Making it compiles the schema, so do that on the caller's thread."""

    def __init__(
        self, params: SamplingParams, choices: int, processor: Processor[Any], context: int, vocab_size: int
    ) -> None:
        self.params = params
        self.processor = processor
        self.context = context
        self.vocab_size = vocab_size
        rules = ReplyRules.of(params, processor, vocab_size)
        self.compiled_rules = CompiledRules(rules, processor)
        self.biases = dict(rules.logit_bias)
        self.penalized = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        self.steered = rules.steers or self.penalized
        self.settings = RowSettings(
            params.effective_temperature(choices),
            params.top_p or 1,
            params.min_p or 0,
            params.top_k if params.top_k and 0 < params.top_k < vocab_size else 0,
            top=-1 if params.logprobs is None else min(params.logprobs, vocab_size),
        )

    def source(self, prompt: Prompt) -> Source | None:
        """What a greedy reply may repeat: its prediction, and the prompt's text."""
        if self.settings.temperature or self.steered:
            return None
        predicted = self.processor.tokenizer.encode((self.params.prediction or "")[:_MAX_PREDICTED])
        ids, image = [*predicted, *prompt.token_ids[-_MAX_SEARCHED:]], self.processor.placeholder_id
        return Source([token for token in ids if token != image and token < self.vocab_size])


class Generation(Request[Piece]):
    """Puts a piece per token. It has random numbers of its own, so other requests cannot affect its draws."""

    def __init__(self, prompt: Prompt, job: Job[Piece], plan: ReplyPlan, choice: int, number: int) -> None:
        """It is that `choice` of its prompt, and has `number` among the job's."""
        super().__init__(prompt, job)
        self._guesser = (source := plan.source(prompt) if choice == 0 else None) and Guesser(source)
        self._followed = len(self.token_ids)  # by the guesser
        params, self._plan, self._number = plan.params, plan, number
        self._max_length = min(plan.context, len(prompt.token_ids) + (params.max_tokens or plan.context))
        max_tokens = self._max_length - len(prompt.token_ids)
        plan.compiled_rules.rules.check_room(max_tokens)
        self._ruled = RuledReply(plan.compiled_rules, max_tokens)
        self._prompt_logprobs: list[dict[int, float] | None] = []
        if params.prompt_logprobs is not None and choice == 0:
            self._prompt_logprobs, self.next_logits = [None], 0
        self._random = random.Random(None if params.seed is None else (params.seed + choice) % 2**64)
        # Of the tokens that a penalty applies to: how often the reply has each.
        self._counts = Counter(dict.fromkeys(prompt.token_ids if params.repetition_penalty != 1 else (), 0))
        self._logprobs: list[dict[int, float]] = []
        self._token_logprobs: list[float] = []
        self._first_token = 0.0

    @property
    def plans_ahead(self) -> bool:
        return self._lookahead() > 0

    def _lookahead(self) -> int:
        """Counts the draws after the next one that can be made now, since no outcome can change them."""
        if self._plan.steered:
            return 0
        return max(self._ruled.free_steps() - 1, 0)

    def guesses(self, most: int) -> list[tuple[int, float]]:
        if not self._guesser:
            return []
        length = len(self.token_ids)
        for end in range(max(self._followed, length - 2 * most) + 1, length + 1):
            self._guesser.advance(self.token_ids[max(end - 8, 0) : end])
        self._followed = length
        return self._guesser.guesses(min(most, self._lookahead()))

    def draws(self, count: int) -> list[Draw]:
        top = min(self._plan.params.prompt_logprobs or 0, self._plan.vocab_size)
        known = self.prompt.token_ids[self.next_logits + 1 : self.next_logits + 1 + count]
        draws = [Draw(RowSettings(forced=token, top=top)) for token in known]
        if len(draws) < count:
            settings = self._plan.settings
            if settings.temperature:
                settings = settings._replace(key=self._random.getrandbits(64))
            draws.append(Draw(settings, self._adjustments(), self._ruled.allowed(self._plan.vocab_size)))
        return draws

    def _adjustments(self) -> Array | None:
        params, biases = self._plan.params, self._plan.biases
        if not (self._plan.penalized or biases):
            return None
        counts = self._counts if self._plan.penalized else {}
        tokens = list(counts | biases)
        adjustments, uses = np.zeros(len(tokens), ADJUSTMENT), np.fromiter(counts.values(), int)
        adjustments["token"], adjustments["penalty"] = tokens, 1
        adjustments["penalty"][: len(uses)] = params.repetition_penalty
        adjustments["bias"][: len(uses)] = -params.frequency_penalty * uses - params.presence_penalty * (
            uses > 0
        )
        if biases:
            adjustments["bias"] += [biases.get(token, 0) for token in tokens]
        return adjustments

    def accept(self, sample: Sample) -> None:
        if self.next_logits < len(self.prompt.token_ids) - 1:
            (own, *best), (logprob, *others) = sample
            self._prompt_logprobs.append(dict(zip(best, others, strict=True)) | {own: logprob})
            return
        self.token_ids.append(token := sample.ids[0])
        self._counts[token] += 1
        self._first_token = self._first_token or time.perf_counter() - self.queued_at
        if sample.logprobs:
            self._logprobs.append(dict(zip(sample.ids[1:], sample.logprobs[1:], strict=True)))
            self._token_logprobs.append(sample.logprobs[0])
        text = self._ruled.add(token)
        reply = None
        if finish_reason := self._ruled.finish_reason:
            self.answered = True
            reply = self._reply(finish_reason)
        piece = Piece(text, [token], reply, self._logprobs[-1:] or None, self._token_logprobs[-1:] or None)
        self.job.put((self._number, piece), last=self.answered)

    def _reply(self, finish_reason: FinishReason) -> Reply:
        return Reply(
            text=self._ruled.text,
            token_ids=self.token_ids[len(self.prompt.token_ids) :],
            prompt_token_ids=self.prompt.token_ids,
            finish_reason=finish_reason,
            logprobs=self._logprobs or None,
            token_logprobs=self._token_logprobs or None,
            num_cached_tokens=self.num_cached or 0,
            timings=Timings(self._first_token, time.perf_counter() - self.queued_at),
            prompt_logprobs=self._prompt_logprobs or None,
        )


class Scoring(Request[list[float]]):
    """Puts, once, the log-probability of each target token."""

    def __init__(self, prompt: Prompt, targets: Sequence[int], exact: bool = False) -> None:
        super().__init__(replace(prompt, cache_scope=prompt.cache_scope + b"exact" * exact), Job())
        self.exact = exact
        self.token_ids += targets[:-1]
        self.prefill_length = len(self.token_ids)
        self._targets = targets
        self._scores: list[float] = []

    def draws(self, count: int) -> list[Draw]:
        done = len(self._scores)
        return [Draw(RowSettings(forced=token, top=0)) for token in self._targets[done : done + count]]

    def accept(self, sample: Sample) -> None:
        self._scores.append(sample.logprobs[0])
        if len(self._scores) == len(self._targets):
            self.answered = True
            self.job.put((0, self._scores), last=True)


class Encoding(Request[list[Array]]):
    """Puts, once, the float32 features of each of its prompt's images. The decoder never sees it."""

    def deliver(self) -> None:
        features = [to_array(self.features[image.key]).astype(FLOAT32) for image in self.prompt.images]
        self.answered = True
        self.job.put((0, features), last=True)
