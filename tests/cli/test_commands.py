"""The commands, run in this process."""

import io
import logging
import sys

import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.cli.main import main
from fastdeploy_vl.cli.terminal import printable
from fastdeploy_vl.ops import dense, native
from tests.support import IMAGES, ask, checkpoint_of

MODEL = checkpoint_of("deepseek-vl2-mha")
IMAGE = IMAGES / "tiny.png"


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the exit status, stdout and stderr."""
    logger = logging.getLogger("fastdeploy_vl")
    monkeypatch.setattr(logger, "addHandler", lambda handler: None)
    monkeypatch.setattr(logger, "setLevel", lambda level: None)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["fastdeploy-vl", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def requests(monkeypatch):
    """The messages and sampling parameters of each request."""
    seen, stream = [], Predictor.stream
    monkeypatch.setattr(
        Predictor, "stream", lambda self, *both, **named: seen.append(both) or stream(self, *both, **named)
    )
    return seen


def test_chat_prints_the_reply_piece_by_piece(run, monkeypatch):
    with Predictor(MODEL) as predictor:
        reply = predictor.chat(ask("Hi", IMAGE), SamplingParams(temperature=0, max_tokens=8))
    flushes = []
    monkeypatch.setattr(sys.stdout, "flush", lambda: flushes.append(None))
    found = run("chat", MODEL, "Hi", "-i", IMAGE, "--max-tokens=8")
    assert found == (0, reply.text.lstrip(" ") + "\n", "(cut off after 8 tokens)\n")
    assert len(flushes) >= 8


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--temperature 0.5 --top-p 0.9", {"temperature": 0.5, "top_p": 0.9}),
        ("--top-k 3 --min-p 0.1 --seed 0", {"top_k": 3, "min_p": 0.1, "seed": 0}),
        ("--stop a --stop b --stop-token-ids 7", {"stop": ["a", "b"], "stop_token_ids": [7]}),
        ("--ignore-eos --no-skip-special-tokens", {"ignore_eos": True, "skip_special_tokens": False}),
        ("--repetition-penalty 2 --presence-penalty 1", {"repetition_penalty": 2, "presence_penalty": 1}),
        ("--frequency-penalty -1", {"frequency_penalty": -1}),
    ],
)
def test_sampling_flags(run, requests, flags, expected):
    assert run("chat", MODEL, "Hi", "--max-tokens=2", *flags.split())[0] == 0
    assert requests[0][1] == SamplingParams(**{"max_tokens": 2} | expected)


def test_piped_conversation(run, requests):
    lines = f"One\n\n/image '{IMAGE}'\nTwo\r\n/clear\nThree\n/exit\nFour\n"
    status, out, _ = run("chat", MODEL, "--system=Be brief.", "--max-tokens=3", stdin=lines.encode())
    first, second, third = (messages for messages, _ in requests)
    assert status == 0
    assert second[:2] == first
    assert out.startswith(second[2]["content"] + "\n")
    assert [part["type"] for part in second[3]["content"]] == ["image", "text"]
    assert third == [{"role": "system", "content": "Be brief."}, *ask("Three")]


def test_interrupt_ends_a_piped_conversation(run, monkeypatch):
    def interrupt(*arguments, **named):
        raise KeyboardInterrupt

    monkeypatch.setattr(Predictor, "stream", interrupt)
    assert run("chat", MODEL, stdin=b"One\nTwo\n") == (130, "", "")


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["/no/such\nmodel", "Hi"], b"", "neither a folder nor a hub id"),
        ([MODEL, "Hi", "-i", "absent.png"], b"", "absent.png"),
        ([MODEL, "Hi", "--temperature=-1"], b"", "temperature"),
        ([MODEL, "Hi", "--dtype=int3"], b"", "dtype"),
        ([MODEL, "Hi", "--mm-processor-kwargs={"], b"", "not valid JSON"),
        ([MODEL, "Hi", "--mm-processor-kwargs=[1]"], b"", "mm_processor_kwargs"),
        ([MODEL, "Hi " * 99, "--max-model-len=32"], b"", "32"),
        ([MODEL], b"/image absent.png\nHi\n", "absent.png"),
        ([MODEL], b"caf\xe9\n", "not valid Unicode"),
    ],
)
def test_errors_are_one_line(run, arguments, stdin, cause):
    status, out, err = run("chat", *arguments, stdin=stdin)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert cause in err


def test_text_is_escaped_only_where_it_must_be():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    assert printable("é\x1b[2J\n", stream) == "\\xe9\x1b[2J\n"
    stream.isatty = lambda: True
    assert printable("é\x1b[2J\n", stream) == "\\xe9\\x1b[2J\n"


def test_doctor(run):
    status, out, _ = run("doctor", MODEL)
    assert status == 0
    assert "paged_attention   ok" in out
    assert "model: ok" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "fastdeploy"], "needs a MODEL"),
        (["--engine", "fastdeploy", "--quantization", "wint8", MODEL], "needs a MODEL, before"),
        ([MODEL, "--quantization", "wint8"], "takes --quantization only with --engine fastdeploy"),
        ([MODEL, "--engine", "fastdeploy"], "FastDeploy is not installed"),
    ],
)
def test_doctor_mistakes(run, arguments, message):
    status, out, err = run("doctor", *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_doctor_fails_on_a_wrong_op(run, monkeypatch):
    embed = dense.embed
    monkeypatch.setattr(dense, "embed", lambda *arguments: embed(*arguments) * 1.001)
    status, out, _ = run("doctor")
    assert status == 1
    assert [line.split()[0] for line in out.splitlines() if "WRONG" in line] == ["embed"]


def test_doctor_fails_without_kernels(run, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    status, out, _ = run("doctor")
    assert status == 1
    assert "kernels: none" in out
