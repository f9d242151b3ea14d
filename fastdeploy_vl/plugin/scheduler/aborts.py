"""Aborts requests on a release whose own way of doing so harms other requests.

That release tells the worker to empty the request's slot even if it has none, which stops the worker or
another request. For a request that is still queued, it moves the queue's cursor back, so that an earlier
request runs twice. Here the scheduler's own thread aborts a request, between two rounds of scheduling.
"""

import queue
from collections.abc import Iterable
from typing import Any

from fastdeploy.engine.request import RequestOutput, RequestStatus

from fastdeploy_vl.plugin.tasks import ABORT_METHOD

_CLIENT_CLOSED_REQUEST = 499


class SafeAborts:
    """Wraps the resource manager's `schedule`, and aborts requests before each round."""

    def __init__(self, resource_manager: Any, request_queue: Any) -> None:
        """`request_queue` knows all unfinished requests, and `resource_manager` those it has handed on."""
        self._manager = resource_manager
        self._request_queue = request_queue
        self._schedule = resource_manager.schedule
        # Any thread puts the ids to abort into `_asked`. The scheduler's thread moves them to `_pending`.
        self._asked: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._pending: set[str] = set()

    def ask(self, control_request: Any) -> None:
        """Notes the requests to abort. Any thread may call it."""
        for request_id in control_request.args["request_ids"]:
            self._asked.put(request_id)

    def schedule(self) -> tuple[list[Any], list[Any]]:
        """Gives the next tasks and errors, as the resource manager's method of this name does."""
        while not self._asked.empty():
            self._pending.add(self._asked.get())
        tasks = self._abort_pending() if self._pending else []
        if tasks:
            # The freed blocks may be given out only after the worker has been told to let go of them.
            return tasks, []
        return self._schedule()  # type: ignore[no-any-return]

    def _abort_pending(self) -> list[Any]:
        """Aborts the pending requests that are waiting or running, and returns the tasks for the worker.

        Those that have not reached the resource manager yet are tried again in the next round.
        """
        manager = self._manager
        tasks = []
        with manager.lock:
            # Forget the requests that have finished meanwhile. A queue that several engines share has no
            # list of its requests, so one that is still in there is forgotten too, and runs to its end.
            unfinished = getattr(self._request_queue, "requests", manager.requests)
            self._pending = {name for name in self._pending if name in unfinished}
            manager.abort_req_ids_set &= manager.requests.keys()

            for request in self._pending_among(manager.waiting):
                self._drop_waiting(request)
            for request in self._pending_among(manager.running):
                tasks.append(self._stop_running(request))
        return tasks

    def _pending_among(self, requests: Iterable[Any]) -> list[Any]:
        return [request for request in requests if request.request_id in self._pending]

    def _drop_waiting(self, request: Any) -> None:
        manager = self._manager
        manager.waiting.remove(request)
        del manager.requests[request.request_id]
        if request.status == RequestStatus.PREEMPTED:
            # Such a request has given up its blocks, but it still has its slot.
            manager.tasks_list[request.idx] = None
            manager.stop_flags[request.idx] = True
            del manager.req_dict[request.request_id]
        last_output = RequestOutput(
            request_id=request.request_id,
            finished=True,
            error_code=_CLIENT_CLOSED_REQUEST,
            error_msg="Aborted",
        )
        self._request_queue.put_results([last_output])

    def _stop_running(self, request: Any) -> Any:
        """Gives the task that empties its slot. FastDeploy ends the request when the worker reports that."""
        manager = self._manager
        manager.running.remove(request)
        manager._free_blocks(request)
        manager.abort_req_ids_set.add(request.request_id)
        return manager._prepare_preempt_task(request)


def install_safe_aborts(resource_manager: Any, request_queue: Any) -> None:
    # This import is late because that module loads the token processor, and so this one.
    from fastdeploy.engine.common_engine import EngineService

    aborts = SafeAborts(resource_manager, request_queue)
    resource_manager.schedule = aborts.schedule
    # FastDeploy finds a control method by this name.
    setattr(EngineService, f"_control_{ABORT_METHOD}", aborts.ask)
