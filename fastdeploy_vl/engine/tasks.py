"""Defines the kinds of request: for a reply, for the likelihood of a given one, and for image features."""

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
from fastdeploy_vl.engine.drafts import MAX_MATCH, NgramProposer, Source
from fastdeploy_vl.engine.request import Draw, Job, Request, Sample
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.ops.sampling import ADJUSTMENT, RowSettings

# Draft tokens are looked up in this much of a prediction's start and of a prompt's end.
_MAX_PREDICTION_CHARACTERS = 100_000
_MAX_LOOKUP_TOKENS = 16_384


class ReplyPlan:
    """The settings that a job's choices share. Making it compiles the schema, on the caller's thread."""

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
        self.settings = _row_settings(params, choices, vocab_size)

    def source(self, prompt: Prompt) -> Source | None:
        """Returns the source of a greedy reply's draft tokens: its prediction, and the prompt's text."""
        if self.settings.temperature or self.steered:
            return None
        prediction = self.params.prediction or ""
        predicted_ids = self.processor.tokenizer.encode(prediction[:_MAX_PREDICTION_CHARACTERS])
        ids = [*predicted_ids, *prompt.token_ids[-_MAX_LOOKUP_TOKENS:]]
        placeholder_id = self.processor.placeholder_id
        return Source([token for token in ids if token != placeholder_id and token < self.vocab_size])


def _row_settings(params: SamplingParams, choices: int, vocab_size: int) -> RowSettings:
    """Translates sampling parameters for the sampler, where a `top_k` of 0 and a `top` of -1 mean off."""
    top_k = params.top_k or 0
    return RowSettings(
        temperature=params.effective_temperature(choices),
        top_p=params.top_p or 1,
        min_p=params.min_p or 0,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top=-1 if params.logprobs is None else min(params.logprobs, vocab_size),
    )


class Generation(Request[Piece]):
    """Generates one reply, and puts a piece for each token.

    It has random numbers of its own, so other requests cannot affect its draws.
    """

    def __init__(self, prompt: Prompt, job: Job[Piece], plan: ReplyPlan, choice: int, number: int) -> None:
        """`choice` is the reply's index among those of its prompt, and `number` among those of the job."""
        super().__init__(prompt, job)
        params = plan.params
        self._plan = plan
        self._number = number

        source = plan.source(prompt) if choice == 0 else None
        self._proposer = NgramProposer(source) if source else None
        self._proposer_length = len(self.token_ids)  # The proposer has followed this many tokens.

        max_length = min(plan.context, len(prompt.token_ids) + (params.max_tokens or plan.context))
        max_tokens = max_length - len(prompt.token_ids)
        plan.compiled_rules.rules.check_room(max_tokens)
        self._ruled = RuledReply(plan.compiled_rules, max_tokens)

        self._prompt_logprobs: list[dict[int, float] | None] = []
        if params.prompt_logprobs is not None and choice == 0:
            self._prompt_logprobs = [None]  # Nothing predicts the first token.
            self.next_logits = 0

        seed = None if params.seed is None else (params.seed + choice) % 2**64
        self._random = random.Random(seed)

        # This has the tokens that a penalty applies to, and counts how often the reply has each.
        self._counts: Counter[int] = Counter()
        if params.repetition_penalty != 1:
            self._counts = Counter(dict.fromkeys(prompt.token_ids, 0))

        self._logprobs: list[dict[int, float]] = []
        self._token_logprobs: list[float] = []
        self._first_token_seconds = 0.0

    @property
    def plans_ahead(self) -> bool:
        return self._lookahead() > 0

    def _lookahead(self) -> int:
        """Counts the draws after the next one that can be made now, since no outcome can change them."""
        if self._plan.steered:
            return 0
        return max(self._ruled.free_steps() - 1, 0)

    def propose_drafts(self, max_tokens: int) -> list[tuple[int, float]]:
        if not self._proposer:
            return []
        # A proposer that has fallen far behind skips all but the latest tokens.
        length = len(self.token_ids)
        followed = max(self._proposer_length, length - 2 * max_tokens)
        for end in range(followed + 1, length + 1):
            start = max(end - MAX_MATCH, 0)
            self._proposer.advance(self.token_ids[start:end])
        self._proposer_length = length
        return self._proposer.propose(min(max_tokens, self._lookahead()))

    def draws(self, count: int) -> list[Draw]:
        # Within the prompt the next token is known, and only its logprobs are wanted.
        top = min(self._plan.params.prompt_logprobs or 0, self._plan.vocab_size)
        first = self.next_logits + 1
        known_tokens = self.prompt.token_ids[first : first + count]
        draws = [Draw(RowSettings(forced=token, top=top)) for token in known_tokens]
        if len(draws) < count:
            settings = self._plan.settings
            if settings.temperature:
                settings = settings._replace(key=self._random.getrandbits(64))
            draws.append(Draw(settings, self._adjustments(), self._ruled.allowed(self._plan.vocab_size)))
        return draws

    def _adjustments(self) -> Array | None:
        """Returns the penalties and biases for the next token's logits, or None if the request has none."""
        params = self._plan.params
        biases = self._plan.biases
        if not (self._plan.penalized or biases):
            return None
        counts = self._counts if self._plan.penalized else {}
        tokens = list(counts | biases)  # The penalized tokens come first.
        adjustments = np.zeros(len(tokens), ADJUSTMENT)
        adjustments["token"] = tokens
        adjustments["penalty"] = 1

        uses = np.fromiter(counts.values(), int)
        is_present = uses > 0
        penalized = adjustments[: len(uses)]
        penalized["penalty"] = params.repetition_penalty
        penalized["bias"] = -params.frequency_penalty * uses - params.presence_penalty * is_present
        if biases:
            adjustments["bias"] += [biases.get(token, 0) for token in tokens]
        return adjustments

    def accept(self, sample: Sample) -> None:
        if self.next_logits < len(self.prompt.token_ids) - 1:
            self._accept_prompt_token(sample)
        else:
            self._accept_reply_token(sample)

    def _accept_prompt_token(self, sample: Sample) -> None:
        logprobs = _top_logprobs(sample)
        logprobs[sample.ids[0]] = sample.logprobs[0]
        self._prompt_logprobs.append(logprobs)

    def _accept_reply_token(self, sample: Sample) -> None:
        token = sample.ids[0]
        self.token_ids.append(token)
        self._counts[token] += 1
        if not self._first_token_seconds:
            self._first_token_seconds = time.perf_counter() - self.queued_at
        if sample.logprobs:
            self._logprobs.append(_top_logprobs(sample))
            self._token_logprobs.append(sample.logprobs[0])

        text = self._ruled.add(token)
        reply = None
        if self._ruled.finish_reason:
            self.answered = True
            reply = self._reply(self._ruled.finish_reason)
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
            timings=Timings(self._first_token_seconds, time.perf_counter() - self.queued_at),
            prompt_logprobs=self._prompt_logprobs or None,
        )


def _top_logprobs(sample: Sample) -> dict[int, float]:
    return dict(zip(sample.ids[1:], sample.logprobs[1:], strict=True))


class Scoring(Request[list[float]]):
    """Scores a given reply. Its one output has the log-probability of each target token."""

    def __init__(self, prompt: Prompt, targets: Sequence[int], exact: bool = False) -> None:
        cache_scope = prompt.cache_scope
        if exact:
            cache_scope += b"exact"  # Blocks that the int16 GEMM computed must not serve this request.
        super().__init__(replace(prompt, cache_scope=cache_scope), Job())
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
    """Encodes a prompt's images, without the decoder. Its one output has the float32 features of each."""

    def deliver(self) -> None:
        features = [to_array(self.features[image.key]).astype(FLOAT32) for image in self.prompt.images]
        self.answered = True
        self.job.put((0, features), last=True)
