"""`parse_corpus`, which docs/corpus.md describes."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import boolean, brief, whole_number
from fastdeploy_vl.corpus.ledger import Ledger
from fastdeploy_vl.corpus.listing import list_sources
from fastdeploy_vl.corpus.local_workers import LocalWorker
from fastdeploy_vl.corpus.planning import Plan, Shard, make_plan
from fastdeploy_vl.corpus.ray_workers import RayWorkers, open_ray
from fastdeploy_vl.corpus.records import Job, Status
from fastdeploy_vl.corpus.schedule import Schedule
from fastdeploy_vl.corpus.state import State
from fastdeploy_vl.corpus.storage import Place
from fastdeploy_vl.corpus.summaries import FIELDS, INDEX, write_summaries
from fastdeploy_vl.documents.api import one_or_many
from fastdeploy_vl.documents.options import Location, ReadingOptions, reads_auto
from fastdeploy_vl.documents.writing_options import WritingOptions, plan_writing

logger = logging.getLogger(__name__)

_GROUP_SIZE = 16  # This many files fill a model's batches, and a worker's death costs little.


@dataclass(frozen=True)
class CorpusSummary:
    """How one shard's files stand after a run. The index has each file."""

    files: Mapping[str, int]  # This counts them by their status.
    unchanged: int  # This many of them needed no reading in this run.
    pages: int  # This many were read in this run.
    index: str
    fields_csv: str | None


def parse_corpus(
    model: Location,
    files: Location | Iterable[Location],
    output: Location,
    *,
    shard: str | None = None,
    ray: str | None = None,
    ray_workers: int | None = None,
    group_size: int = _GROUP_SIZE,
    retry_set_aside: bool = False,
    **options: Any,
) -> CorpusSummary:
    """Parses files or URLs as `parse` does with `keep_folders`, and takes its other options.

    A file that fails is logged and listed in the index, and raises nothing.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"each worker loads the model, so model must be a name, not {brief(model)}")
    own_shard = Shard.of(shard)
    group_size = whole_number("group_size", group_size, 1)
    retry_set_aside = boolean("retry_set_aside", retry_set_aside)
    if ray_workers is not None and ray is None:
        raise InputError("--ray-workers needs --ray")
    reading, writing = _split_options(options)
    schema = plan_writing(writing).schema
    if schema:
        writing = dataclasses.replace(writing, schema=schema.root)  # A worker may not have its file.
    destination = Place.of("output", output)

    sources = list_sources(list(one_or_many(files)))
    state = State(destination)
    state.create()
    with contextlib.closing(Ledger(state)) as ledger:
        ledger.refresh()
        plan = make_plan(sources, ledger.standings(), own_shard, retry_set_aside=retry_set_aside)
        _log_plan(plan)

        job = Job(os.fspath(model), reading, writing, destination, has_work=bool(plan.tasks))
        schedule = Schedule(state, ledger, plan.tasks)
        with contextlib.closing(schedule), _open_workers(ray, ray_workers, reading) as workers:
            schedule.form_groups(group_size, workers.count)
            workers.run(job, schedule)

        state.note_end(f"{own_shard.number}-of-{own_shard.total}")
        write_summaries(destination, state, ledger, schema.columns if schema else None)

    statuses = plan.settled + schedule.progress.statuses
    return CorpusSummary(
        files={status.value: statuses[status] for status in Status},
        unchanged=plan.settled.total(),
        pages=schedule.progress.page_count,
        index=_shown(destination / INDEX),
        fields_csv=_shown(destination / FIELDS) if schema else None,
    )


def _split_options(options: Mapping[str, Any]) -> tuple[ReadingOptions, WritingOptions]:
    writing_names = {each.name for each in dataclasses.fields(WritingOptions)}
    writing = {name: value for name, value in options.items() if name in writing_names}
    reading = {name: value for name, value in options.items() if name not in writing_names}
    if reading.pop("keep_folders", None) is False:
        raise InputError("a corpus always keeps its folders, so leave out --no-keep-folders")
    # The default comes from the driver's environment, which a worker on another node does not have.
    reading["read"] = "auto" if reads_auto(reading.get("read")) else "model"
    return ReadingOptions(**reading), WritingOptions(**writing)


def _open_workers(
    ray: str | None, count: int | None, reading: ReadingOptions
) -> contextlib.AbstractContextManager[LocalWorker | RayWorkers]:
    if ray is None:
        return contextlib.nullcontext(LocalWorker())
    return open_ray(ray, count, reading)


def _log_plan(plan: Plan) -> None:
    logger.info("%s files to read, %s unchanged", f"{len(plan.tasks):,}", f"{plan.settled.total():,}")
    for source in plan.set_aside:
        logger.error("error: %s: it was set aside; --retry-set-aside reads it again", source.shown_as)


def _shown(place: Place) -> str:
    return place.path if place.is_local else place.url
