"""Requests that have passed every check, on their way through FastDeploy and back."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fastdeploy_vl.decoding.grammar import Grammar
from fastdeploy_vl.plugin.replies import ReplyRules, RuledReply


@dataclass(frozen=True)
class Admitted:
    """One prompt."""

    task: dict[str, Any]  # the keys of FastDeploy's request that we decide
    rules: ReplyRules
    grammar: Grammar | None


@dataclass
class Exchange:
    """What belongs to one HTTP request, and goes when that does."""

    prompts: list[Admitted] = field(default_factory=list)  # those that FastDeploy has yet to ask for
    replies: dict[str, tuple[RuledReply, int]] = field(default_factory=dict)  # by id, each with max_tokens
    failure: Exception | None = None


CURRENT_EXCHANGE: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
