"""The backend that shares questions among several servers of one model, which stand in for each other.

A question goes to the least busy server. If that fails, the next is tried. If it stalls, the question is also
sent to another (a hedged request). A server that failed or stalled rests: it comes last for a while.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.documents import threads
from fastdeploy_vl.documents.backends import remote
from fastdeploy_vl.documents.backends.interface import Chunks, Result, Stream
from fastdeploy_vl.documents.backends.listing import difference
from fastdeploy_vl.documents.backends.remote import Server
from fastdeploy_vl.documents.backends.wire import api_root
from fastdeploy_vl.models.recipe import Question

logger = logging.getLogger(__name__)

_REST_SECONDS = 30  # For this long, a server that failed or stalled gets work only if the others fail too.
_WATCH_SECONDS = 0.5  # A question that waits looks this often whether its server has stalled.

# A request has stalled once it is silent for both this long, and this many times the slowest whole reply.
STALL_SECONDS = 20
_STALL_FACTOR = 3


@dataclass(eq=False)
class _Member:
    """A server, and how it has fared."""

    server: Server
    open_requests: set["_Request"] = field(default_factory=set)
    request_count: int = 0
    answered_at: float = 0
    resting_until: float = 0

    @property
    def is_resting(self) -> bool:
        return self.resting_until > time.monotonic()

    def rank(self) -> tuple[bool, int, int]:
        """Orders servers for new work: not resting first, then the least busy, then the least used."""
        return self.is_resting, len(self.open_requests), self.request_count

    def rest(self, reason: str) -> None:
        if not self.is_resting:
            logger.warning("trying another server: %s", reason)
        self.resting_until = time.monotonic() + _REST_SECONDS


class _Abandoned(Exception):
    """Ends a request whose question another server has answered."""


@dataclass(eq=False)
class _Request:
    """One server's try at one question."""

    member: _Member
    heard_at: float = field(default_factory=time.monotonic)  # It began, or last sent a token, at this time.
    abandoned: bool = False

    def stream(self, question: Question) -> Chunks:
        with contextlib.closing(self.member.server.stream(question)) as chunks:
            for chunk in chunks:
                if self.abandoned:
                    raise _Abandoned
                if chunk.text or chunk.logprobs:  # An empty chunk only keeps the connection alive.
                    self.heard_at = time.monotonic()
                yield chunk


class Pool:
    """Implements `interface.Backend` over several servers."""

    crops_at_once = Server.crops_at_once

    def __init__(self, urls: Sequence[str], connect: Callable[[str], Server]) -> None:
        """Goes on without the servers that cannot be reached, as long as one can."""
        self.urls = [api_root(url) for url in urls]
        self.servers = _connect_all(urls, connect)
        _check_same_model(self.servers)
        self.context = min(server.context for server in self.servers)
        self._members = [_Member(server) for server in self.servers]
        self._slowest_reply_seconds = 0.0
        self._lock = threading.Lock()

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        """Runs `work` with one server's `stream` after another until it succeeds, and gives its result.

        If all the servers fail, they are tried again after a pause.
        """
        for pause in remote.RETRY_SECONDS:
            try:
                return self._try_each_server(work)
            except InputError:
                raise  # The question itself is at fault.
            except FastDeployVLError:
                time.sleep(pause)
        return self._try_each_server(work)

    def _try_each_server(self, work: Callable[[Stream], Result]) -> Result:
        """Starts with the least busy server, and adds another when that one fails or stalls.

        A stalled request stays open, since its server may only be slow. The first whole answer is taken.
        """
        untried = list(self._members)
        running: dict[Future[Result], _Request] = {}
        errors: list[FastDeployVLError] = []
        try:
            while running or untried:
                request = self._next_request(untried, list(running.values()))
                if request:
                    untried.remove(request.member)
                    running[self._start(request, work)] = request

                ended, _ = wait(running, _WATCH_SECONDS, FIRST_COMPLETED)
                for future in ended:
                    del running[future]
                    try:
                        return future.result()
                    except FastDeployVLError as error:
                        errors.append(error)
        finally:
            for request in running.values():
                request.abandoned = True

        server_errors = [error for error in errors if not isinstance(error, InputError)]
        raise (server_errors or errors)[0]

    def _next_request(self, untried: Sequence[_Member], running: Sequence[_Request]) -> _Request | None:
        """Opens a request on the best of the untried servers, unless the running ones deserve more time."""
        with self._lock:
            candidates = self._stand_ins(untried, running) if running else untried
            if not candidates:
                return None
            for silent in running:
                seconds = round(time.monotonic() - silent.heard_at)
                silent.member.rest(f"{silent.member.server.url} has been silent for {seconds} seconds")

            member = min(candidates, key=_Member.rank)
            request = _Request(member)
            member.open_requests.add(request)
            member.request_count += 1
            return request

    def _stand_ins(self, untried: Sequence[_Member], running: Sequence[_Request]) -> list[_Member]:
        """Lists the servers that may take over stalled requests: they are idle, or have answered since."""
        patience = max(STALL_SECONDS, _STALL_FACTOR * self._slowest_reply_seconds)
        stalled_before = time.monotonic() - patience
        heard_at = max(request.heard_at for request in running)
        if heard_at > stalled_before:
            return []

        stand_ins = []
        for member in untried:
            # Requests that have stalled keep no server busy. Before the first reply, all may just be slow.
            only_stalled = all(request.heard_at < stalled_before for request in member.open_requests)
            is_idle = not member.open_requests or (only_stalled and self._slowest_reply_seconds > 0)
            if not member.is_resting and (is_idle or member.answered_at > heard_at):
                stand_ins.append(member)
        return stand_ins

    def _start(self, request: _Request, work: Callable[[Stream], Result]) -> Future[Result]:
        started_at = time.monotonic()

        def run() -> Result:
            try:
                result = work(request.stream)
            except Exception as error:
                self._note_failure(request, error)
                raise
            self._note_answer(request, started_at)
            return result

        return threads.start(run)

    def _note_answer(self, request: _Request, started_at: float) -> None:
        member = request.member
        with self._lock:
            member.open_requests.remove(request)
            member.answered_at = time.monotonic()
            self._slowest_reply_seconds = max(self._slowest_reply_seconds, member.answered_at - started_at)

    def _note_failure(self, request: _Request, error: Exception) -> None:
        member = request.member
        with self._lock:
            member.open_requests.remove(request)
            if not (request.abandoned or isinstance(error, InputError)):
                member.rest(repr(str(error)))


def _connect_all(urls: Sequence[str], connect: Callable[[str], Server]) -> list[Server]:
    servers = []
    errors = []
    for url in urls:
        try:
            servers.append(connect(url))
        except FastDeployVLError as error:
            errors.append(error)
    if not servers:
        raise errors[0]
    for failure in errors:
        logger.warning("going on without a server: %s", failure)
    return servers


def _check_same_model(servers: Sequence[Server]) -> None:
    """Refuses servers that list different weights, and says so where their listings cannot be compared."""
    for one, other in itertools.combinations(servers, 2):
        found = difference(one.listing, other.listing)
        if found:
            raise InputError(f"{one.url} and {other.url} have different models: they list {found}")

    # Weights can be compared only if all the servers name them in the same field of their listings.
    are_comparable = any(
        all(server.listing.stated(field) for server in servers) for field in ("identity", "root")
    )
    if len(servers) > 1 and not are_comparable:
        logger.warning("the servers do not all say which weights they have, so they are taken to be the same")
