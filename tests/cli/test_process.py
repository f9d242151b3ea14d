"""The command as a process: its imports, signals, pipes and terminal."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from fastdeploy_vl.cli.main import app
from tests.support import checkpoint_of

COMMAND = [sys.executable, "-m", "fastdeploy_vl"]
LONG_CHAT = [*COMMAND, "chat", checkpoint_of("smolvlm"), "--ignore-eos"]
PATIENCE = 120  # seconds, after which a process counts as hung


@contextlib.contextmanager
def started(command, **options):
    """A shell's background jobs inherit an ignored SIGINT, which a handler set here undoes."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, **options) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("command", ["", *(entry.callback.__name__ for entry in app.registered_commands)])
def test_help_does_not_import_paddle(command):
    arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], *command.split(), "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout
    assert "typer" in imported
    assert "paddle" not in imported


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("closed pipe", 1)])
def test_ends_quietly_in_the_middle_of_a_reply(ending, status):
    with started([*LONG_CHAT, "Hi"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(PATIENCE) == status
        assert process.stderr.read().splitlines()[-1] == b"Loading the weights"


def test_conversation_in_a_terminal():
    screen, terminal = pty.openpty()

    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([screen], [], [], PATIENCE)[0], shown
            shown += os.read(screen, 4096)
        return shown.decode(errors="replace")

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with started(LONG_CHAT, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        os.close(terminal)
        opening = read_until(b">>> ")
        assert "Loading the weights" in opening
        assert "100%" in opening
        os.write(screen, b"/image absent.png\n")
        assert "error: " in read_until(b">>> ")
        os.write(screen, b"Hi\n")
        read_until("\N{REPLACEMENT CHARACTER}".encode())  # random weights soon give stray bytes
        process.send_signal(signal.SIGINT)
        assert "cut off" not in read_until(b">>> ")
        os.write(screen, b"\x04")
        assert process.wait(PATIENCE) == 0
    os.close(screen)


def run_with(arguments, unbuffered="", **streams):
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    streams = {"stderr": subprocess.PIPE} | streams
    return subprocess.run([*COMMAND, *arguments], env=environment, text=True, timeout=PATIENCE, **streams)


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [
        (["--version"], ""),
        (["--version"], "1"),
        (["--help"], ""),
        (["chat", checkpoint_of("smolvlm"), "Hi", "--max-tokens=2"], ""),
    ],
)
def test_a_full_stdout_gives_one_line(arguments, unbuffered):
    with open("/dev/full", "w") as full:
        ended = run_with(arguments, unbuffered, stdout=full)
    assert ended.returncode == 2
    [message] = ended.stderr.split("Loading the weights\n")[-1].splitlines()
    assert message.startswith("error: cannot write")
    assert message.endswith("No space left on device")


@pytest.mark.parametrize("flag", ["--version", "--help"])
def test_a_pipe_that_closes_before_the_last_flush_ends_it_quietly(flag):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with open(writing_end, "w") as pipe:
        ended = run_with([flag], stdout=pipe)
    assert (ended.returncode, ended.stderr) == (1, "")


def test_an_error_keeps_its_status_when_stderr_is_full_or_closed():
    arguments = ["batch", "model", "in.jsonl", "-o", "out.jsonl", "--no-such-flag"]
    with open("/dev/full", "w") as full:
        assert run_with(arguments, stderr=full).returncode == 2
    closed = subprocess.run(["sh", "-c", '"$@" 2>&-', "sh", *COMMAND, *arguments], timeout=PATIENCE)
    assert closed.returncode == 2
