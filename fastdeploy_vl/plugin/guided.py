"""`response_format` and FastDeploy's `guided_*` fields, each as a grammar in llguidance's Lark."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import regex_to_lark

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.schemas import MAX_PATTERN_LENGTH, MAX_SCHEMA_LENGTH, json_schema
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.decoding.grammar import SCHEMA_SUBJECT, schema_grammar

GRAMMAR_SECONDS = 10

# A client's grammar can overflow the compiler's stack, which ends the process. So another process tries it
# first, on a smaller stack than any thread of the server has.
_TRIAL = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from llguidance import LLMatcher, gbnf_to_lark

def trial(text):
    lark = gbnf_to_lark.any_to_lark(text)
    LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
    return lark

threading.stack_size(1 << 20)
sys.stdout.write(ThreadPoolExecutor().submit(trial, sys.stdin.read()).result())
"""


def guided_grammar(fields: Mapping[str, Any]) -> tuple[str | None, str]:
    """The grammar if the request has one, and how an error names it."""
    grammars = [
        (grammar, subject)
        for name, (convert, subject) in _KINDS.items()
        if name in fields and (grammar := convert(fields[name]))
    ]
    if len(grammars) > 1:
        raise InputError("a request takes only one of response_format and the guided_* fields")
    return grammars[0] if grammars else (None, "")


def _from_response_format(response_format: object) -> str | None:
    schema = json_schema(response_format)
    return None if schema is None else schema_grammar(schema)


def _from_json(schema: object) -> str | None:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise InputError(f"guided_json is not valid JSON: {error}") from None
    try:
        return _from_response_format({"type": "json_schema", "json_schema": {"schema": schema}})
    except InputError as error:
        raise InputError(f"guided_json is checked as a response_format, and {error}") from None


def _from_json_object(wanted: object) -> str | None:
    return _from_response_format({"type": "json_object"}) if wanted else None


def _from_regex(pattern: object) -> str:
    text = _text("guided_regex", pattern, MAX_PATTERN_LENGTH)
    if text.replace("\\\\", "").endswith("\\"):  # which the conversion would drop
        raise InputError("guided_regex ends in the middle of an escape")
    return f"start: /{regex_to_lark(text, '')}/"


def _from_choices(choices: object) -> str:
    texts = [
        _text("each of guided_choice", choice, MAX_SCHEMA_LENGTH)
        for choice in listed("guided_choice", choices)
    ]
    alternatives = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    if not 0 < len(alternatives) <= MAX_SCHEMA_LENGTH:
        raise InputError(
            f"guided_choice takes at least one text, and {MAX_SCHEMA_LENGTH:,} characters in all"
        )
    return f"start: CHOICE\nCHOICE: {alternatives}"


def _from_grammar(grammar: object) -> str:
    """From GBNF or Lark."""
    try:
        trial = subprocess.run(
            [sys.executable, "-X", "utf8", "-c", _TRIAL],
            input=_text("guided_grammar", grammar, MAX_SCHEMA_LENGTH).encode(),
            capture_output=True,
            timeout=GRAMMAR_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"guided_grammar takes more than {GRAMMAR_SECONDS} seconds to compile") from None
    if trial.returncode < 0:
        raise InputError("guided_grammar is nested too deeply to compile")
    if trial.returncode or not trial.stdout.strip():
        reason = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"guided_grammar is neither GBNF nor Lark: {brief(reason)}")
    return trial.stdout.decode()


def _text(name: str, value: object, most: int) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= most:
        raise InputError(f"{name} must be a text of 1 to {most:,} characters, not {brief(value)}")
    return value


_KINDS: dict[str, tuple[Callable[[object], str | None], str]] = {
    "response_format": (_from_response_format, SCHEMA_SUBJECT),
    "guided_json": (_from_json, "guided_json has a schema"),
    "guided_json_object": (_from_json_object, "json_object has a schema"),
    "guided_regex": (_from_regex, "guided_regex has a pattern"),
    "guided_choice": (_from_choices, "guided_choice has texts"),
    "guided_grammar": (_from_grammar, "guided_grammar has a grammar"),
}
GUIDED_FIELDS = tuple(_KINDS)
