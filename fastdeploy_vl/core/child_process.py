"""Runs a function in another Python process, for work that would hold the GIL or might crash.

`multiprocessing` and `ProcessPoolExecutor` do not suit a library. They either fork, which is unsafe beside
threads, or run the user's script again. Their workers also outlive a parent that is killed.
"""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

from fastdeploy_vl.core.errors import FastDeployVLError

Argument = TypeVar("Argument")
Result = TypeVar("Result")

# The path is set before any import, since `python -c` would search the current folder first.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_EXIT_SECONDS = 5  # A child that has closed its connection gets this long to give its exit status.


class ChildStopped(FastDeployVLError):
    """The child died, ran out of time or was closed before it answered."""


class _Reply(NamedTuple):
    result: Any = None
    error: Exception | None = None


class ChildProcess(Generic[Argument, Result]):
    """A function that lives in a child process. Any thread may call it, and calls take turns.

    If the child dies, only the call that is under way fails: the next one starts another child. The child
    ends when this object is collected, or when this process ends in any way.
    """

    def __init__(
        self,
        name: str,
        make_function: Callable[[], Callable[[Argument], Result]],
        variables: Mapping[str, str],
        *,
        timeout: float | None = None,
    ) -> None:
        """Starts the child, and raises what `make_function` raises there.

        `make_function` must be picklable. `variables` are added to the child's environment, and error
        messages begin with `name`. A child that takes more than `timeout` seconds over a call is killed.
        """
        self._name = name
        self._make_function = make_function
        self._variables = variables
        self._timeout = timeout
        self._closed = False
        self._turn = threading.Lock()
        self._child = self._start()

    def __call__(self, argument: Argument) -> Result:
        with self._turn:
            if not self._closed and not self._child.is_running():
                self._child = self._start()
            if self._closed:
                self._child.stop()  # It may have been started while `close` was called.
                raise ChildStopped(f"{self._name} was closed")
            result: Result = self._child.ask(argument, self._timeout)
        return result

    def close(self) -> None:
        """Ends the child, from any thread. The call that is under way fails, and so do all later ones."""
        self._closed = True
        self._child.kill()
        with self._turn:
            self._child.stop()

    def _start(self) -> "_Child":
        child = _Child(self._name, self._variables)
        try:
            child.ask(self._make_function)
        except BaseException:
            child.stop()
            raise
        return child


class _Child:
    """One process, and the connection to it."""

    def __init__(self, name: str, variables: Mapping[str, str]) -> None:
        self._name = name
        try:
            self._connection, other_end = multiprocessing.Pipe()
            with other_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(other_end.fileno()), *map(str, sys.path)],
                    stdin=subprocess.PIPE,  # Nothing is written to it: see `_end_with_parent`.
                    stdout=subprocess.DEVNULL,
                    pass_fds=[other_end.fileno()],
                    env={**os.environ, **variables},
                    start_new_session=True,  # Ctrl-C is for the parent to handle.
                )
        except OSError as error:
            raise FastDeployVLError(f"{name} could not start its process: {error}") from error
        self.stop = weakref.finalize(self, _stop, self._process, self._connection)

    def is_running(self) -> bool:
        """Tells whether the process runs. A fork of the parent gets False, so it starts its own child."""
        return self._process.poll() is None

    def kill(self) -> None:
        """Ends the process, and leaves the connection to the thread that may be waiting on it."""
        self._process.kill()

    def ask(self, request: object, timeout: float | None = None) -> Any:
        """Sends a request, and returns its result or raises its error."""
        try:
            self._connection.send(request)
            if not self._connection.poll(timeout):
                raise ChildStopped(f"{self._name} gave no answer within {timeout} seconds")
            reply: _Reply = self._connection.recv()
        except (EOFError, OSError):
            ending = self._describe_exit()
            self.stop()
            raise ChildStopped(f"{self._name} stopped: its process {ending}") from None
        except BaseException:
            self.stop()  # Otherwise the next request would get this one's reply.
            raise
        if reply.error:
            raise reply.error
        return reply.result

    def _describe_exit(self) -> str:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    with process, connection:  # Leaving this closes the pipes and reaps the process.
        process.kill()


def serve(descriptor: int) -> None:
    """Runs in the child. The first request makes the function, and each later one is an argument for it."""
    _end_with_parent()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        made = _attempt(connection.recv())
        connection.send(_Reply(error=made.error))
        while True:
            connection.send(_attempt(made.result, connection.recv()))


def _attempt(function: Callable[..., Any], *arguments: object) -> _Reply:
    """Calls the function, and returns its result or its error as a reply."""
    try:
        return _Reply(result=function(*arguments))
    except Exception as error:
        return _Reply(error=error)


def _end_with_parent() -> None:
    """Asks for SIGIO when standard input closes, which happens however the parent ends.

    On Linux that signal ends the process at once, even while native code holds the GIL. Other systems ignore
    it, and there the child ends when it next uses the connection. `PR_SET_PDEATHSIG` would not do, as it
    fires when the parent's thread ends.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    flags = fcntl.fcntl(sys.stdin, fcntl.F_GETFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, flags | os.O_ASYNC)
