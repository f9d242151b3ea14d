"""Turns a request's constraint into a grammar in llguidance's dialect of Lark."""

import json
import subprocess
import sys

from llguidance import regex_to_lark

from fastdeploy_vl.core.constraints import Constraint
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.decoding.grammar import schema_grammar

GRAMMAR_SECONDS = 10  # A client's grammar may take this long to compile.

# A client's grammar can overflow the compiler's stack, which ends the process. So another process tries it
# first, on a smaller stack than any thread of the server has.
_TRIAL = """
import re, sys, threading
from concurrent.futures import ThreadPoolExecutor
from llguidance import LLMatcher, gbnf_to_lark

def trial(text):
    lark = text if re.search(r"(?m)^ *[?!]start *:(?!:)", text) else gbnf_to_lark.any_to_lark(text)
    LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
    return lark

threading.stack_size(1 << 20)
sys.stdout.write(ThreadPoolExecutor().submit(trial, sys.stdin.read()).result())
"""


def lark_of(constraint: Constraint) -> str:
    kind, value, field = constraint
    if kind == "schema":
        return schema_grammar(value, field)
    if kind == "pattern":
        return f"start: /{regex_to_lark(value, 'd')}/"  # \d is 0 to 9, as in a schema
    if kind == "texts":
        choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in value)
        return f"start: CHOICE\nCHOICE: {choices}"
    return _from_grammar(value, field)


def _from_grammar(grammar: str, field: str) -> str:
    """Converts and checks a grammar in GBNF or Lark, in a child process."""
    try:
        trial = subprocess.run(
            [sys.executable, "-X", "utf8", "-c", _TRIAL],
            input=grammar.encode(),
            capture_output=True,
            timeout=GRAMMAR_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{field} takes more than {GRAMMAR_SECONDS} seconds to compile") from None
    if trial.returncode < 0:
        raise InputError(f"{field} is nested too deeply to compile")
    if trial.returncode or not trial.stdout.strip():
        traceback = trial.stderr.decode(errors="replace").strip()
        last_line = traceback.rpartition("\n")[2]
        raise InputError(f"{field} is neither GBNF nor Lark: {brief(last_line)}")
    return trial.stdout.decode()
