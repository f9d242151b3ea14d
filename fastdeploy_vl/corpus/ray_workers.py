"""Runs a schedule on Ray's actors. Ray places them, restarts them, and retries their groups."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.validation import whole_number
from fastdeploy_vl.corpus.ray_actors import Tally, WorkerActor
from fastdeploy_vl.corpus.ray_cluster import connect
from fastdeploy_vl.corpus.records import Entry, Job
from fastdeploy_vl.corpus.schedule import Group, Schedule
from fastdeploy_vl.corpus.worker import new_scratch_name
from fastdeploy_vl.documents.options import ReadingOptions

logger = logging.getLogger(__name__)

_CPUS_PER_WORKER = 4  # Each worker has a copy of the model, and more threads would wait for each other.
_PATIENCE_SECONDS = 60  # The user is told this often that no worker has started yet.


class _Needs(NamedTuple):
    """Says what Ray reserves for one worker."""

    cpus: int
    gpus: int


class _Call(NamedTuple):
    actor: Any
    group: Group | None  # A call without a group only starts the worker.


class RayWorkers:
    def __init__(self, ray: Any, count: int | None, reading: ReadingOptions) -> None:
        self._ray = ray
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._needs = _needs_of(reading, nodes)
        self.count = count or sum(_room_for(self._needs, node) for node in nodes)
        if not self.count:
            raise InputError(
                f"no node has room for a worker with {self._needs.cpus} CPUs and {self._needs.gpus} GPUs: "
                "give fewer --num-threads, or --ray-workers to wait for more nodes"
            )
        self._calls: dict[Any, _Call] = {}  # These are under way, by Ray's references to their results.
        self._has_started = False
        self._tally = self._start_tally()

    def run(self, job: Job, schedule: Schedule) -> None:
        job = _with_threads(job, self._needs.cpus)
        count = max(min(self.count, schedule.waiting_count), 1)
        logger.info("workers: %d; CPUs for each: %d; GPUs for each: %d", count, *self._needs)
        actor_class = self._ray.remote(
            num_cpus=self._needs.cpus, num_gpus=self._needs.gpus, max_restarts=-1, max_task_retries=-1
        )(WorkerActor)
        try:
            for _ in range(count):
                self._call(actor_class.remote(job, new_scratch_name()), None)
            while self._calls:
                self._take_one_result(schedule)
        finally:
            for call in self._calls.values():
                self._ray.kill(call.actor)

    def _start_tally(self) -> Any:
        own_node = self._ray.get_runtime_context().get_node_id()
        here = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(own_node, soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": here, "max_restarts": -1, "max_task_retries": -1}
        return self._ray.remote(**options)(Tally).remote()

    def _call(self, actor: Any, group: Group | None) -> None:
        self._calls[actor.read.remote(group, self._tally)] = _Call(actor, group)

    def _take_one_result(self, schedule: Schedule) -> None:
        ready, _ = self._ray.wait(list(self._calls), timeout=_PATIENCE_SECONDS)
        if not ready:
            if not self._has_started:
                logger.info("no worker has started yet: it may be loading, or waiting for a free node")
            return

        [reference] = ready
        actor, group = self._calls[reference]
        entries = self._result_of(reference)
        del self._calls[reference]
        self._has_started = True
        if group and entries is None:
            schedule.give_up(group, "its process died")
        elif group and entries:
            schedule.finish(group, entries)

        if schedule.waiting_count:
            self._call(actor, schedule.take())
        else:
            self._release(actor)

    def _result_of(self, reference: Any) -> Sequence[Entry] | None:
        try:
            entries: Sequence[Entry] | None = self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, FastDeployVLError):
                raise error.cause from None
            raise
        except self._ray.exceptions.RayError as error:
            raise FastDeployVLError(f"Ray cannot run a worker: {error}") from None
        return entries

    def _release(self, actor: Any) -> None:
        """Ends the workers that have no group. One whose node is gone can then restart in their place."""
        self._ray.kill(actor)
        for reference, call in list(self._calls.items()):
            if call.group is None:
                self._ray.kill(call.actor)
                del self._calls[reference]


@contextlib.contextmanager
def open_ray(address: str, count: int | None, reading: ReadingOptions) -> Iterator[RayWorkers]:
    if count is not None:
        count = whole_number("ray_workers", count, 1)
    with connect(address) as ray:
        yield RayWorkers(ray, count, reading)


def _needs_of(reading: ReadingOptions, nodes: Sequence[dict[str, float]]) -> _Needs:
    options = reading.predictor_options or {}
    wants_gpu = not reading.server and options.get("device") != "cpu"
    has_gpus = any(node.get("GPU") for node in nodes)
    gpus = 0
    if wants_gpu and (has_gpus or str(options.get("device")).startswith("gpu")):
        gpus = options.get("pipeline_parallel_size", 1)

    # By default a worker fits the smallest node that it can use, and leaves no GPU without CPUs.
    usable = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpus]
    shares = [node["CPU"] * gpus / node["GPU"] if gpus else node["CPU"] for node in usable]
    default_cpus = max(int(min([_CPUS_PER_WORKER, *shares])), 1)
    return _Needs(options.get("num_threads") or default_cpus, gpus)


def _room_for(needs: _Needs, node: dict[str, float]) -> int:
    by_cpus = int(node.get("CPU", 0) // needs.cpus)
    return min(by_cpus, int(node.get("GPU", 0) // needs.gpus)) if needs.gpus else by_cpus


def _with_threads(job: Job, cpus: int) -> Job:
    """Ray does not confine an actor to its CPUs, so each would otherwise use all of its node's."""
    options = {**(job.reading.predictor_options or {}), "num_threads": cpus}
    return dataclasses.replace(job, reading=dataclasses.replace(job.reading, predictor_options=options))
