"""Several servers of one model, which share the work and stand in for each other."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.documents.backends import remote
from fastdeploy_vl.documents.backends.interface import Result, Stream
from fastdeploy_vl.documents.backends.remote import Server, api_root

logger = logging.getLogger(__name__)

_REST_SECONDS = 30  # for which a server that has failed gets work only if the others fail too


class Pool:
    crops_at_once = Server.crops_at_once

    def __init__(
        self, urls: Sequence[str], connect: Callable[[str], Server], stack: contextlib.ExitStack
    ) -> None:
        self.servers, roots, errors = list[Server](), sorted(map(api_root, urls)), list[FastDeployVLError]()
        for url in urls:
            try:
                self.servers.append(stack.enter_context(connect(url)))
            except FastDeployVLError as error:
                errors.append(error)
        if not self.servers:
            raise errors[0]
        for failure in errors:
            logger.warning("going on without a server: %s", failure)
        if len(weights := set().union(*(server.weights for server in self.servers))) > 1:
            raise InputError("the servers have different models: their identities in /v1/models differ")
        # It must not depend on which of them can be reached, or a rerun would read every page again.
        self.identity = (
            next(server.identity for server in self.servers if server.weights) if weights else roots
        )
        self.context = min(server.context for server in self.servers)
        self._lock, self._open, self._given = threading.Lock(), Counter[Server](), Counter[Server]()
        self._resting_until = dict.fromkeys(self.servers, 0.0)

    def identity_v1(self) -> object:
        return self.servers[0].identity_v1()

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        """On the least busy server, then on each other one, and after a pause on all of them again."""
        for pause in (*remote.RETRY_SECONDS, None):
            untried, errors = list(self.servers), list[FastDeployVLError]()
            while untried:
                untried.remove(server := self._take(untried))
                try:
                    return work(server.stream)
                except FastDeployVLError as error:
                    errors.append(error)
                    if not isinstance(error, InputError):
                        self._rest(server, error)
                finally:
                    with self._lock:
                        self._open[server] -= 1
            if pause is None or all(isinstance(error, InputError) for error in errors):
                break
            time.sleep(pause)
        raise errors[0]

    def _take(self, servers: Sequence[Server]) -> Server:
        with self._lock:
            now = time.monotonic()
            server = min(
                servers, key=lambda one: (self._resting_until[one] > now, self._open[one], self._given[one])
            )
            self._open[server] += 1
            self._given[server] += 1
        return server

    def _rest(self, server: Server, error: Exception) -> None:
        if self._resting_until[server] <= time.monotonic():
            logger.warning("trying another server: %r", str(error))
        self._resting_until[server] = time.monotonic() + _REST_SECONDS
