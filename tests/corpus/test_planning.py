"""Listing, naming and scheduling, without workers."""

import contextlib
import os
import random
import shutil
from pathlib import Path

import pytest

from fastdeploy_vl import InputError, parse
from fastdeploy_vl.corpus.ledger import Ledger, Standing
from fastdeploy_vl.corpus.listing import list_sources
from fastdeploy_vl.corpus.planning import Shard, make_plan
from fastdeploy_vl.corpus.records import Source, Status, Task
from fastdeploy_vl.corpus.schedule import Schedule
from fastdeploy_vl.corpus.state import State
from fastdeploy_vl.corpus.storage import Place
from fastdeploy_vl.corpus.summaries import write_summaries
from tests.corpus.corpora import index_of, write_scan
from tests.documents.replaying import replaying


def source(path, size=1):
    return Source(Place("s3", f"in/{path}"), f"s3://in/{path}", path, size, "v1")


def names_of(sources, standings=None, shard="0/1"):
    plan = make_plan(sources, standings or {}, Shard.of(shard), retry_set_aside=False)
    return {task.source.relative_path: task.name for task in plan.tasks}


@pytest.fixture
def state(tmp_path):
    state = State(Place.of("output", tmp_path / "out"))
    state.create()
    return state


@pytest.fixture
def ledger(state):
    with contextlib.closing(Ledger(state)) as ledger:
        yield ledger


@pytest.mark.parametrize("seed", range(10))
def test_shards_agree_however_far_the_others_have_come(seed):
    chance = random.Random(seed)
    paths = [
        f"{stem}.{suffix}" for stem in ("a", "a-2", "a-3", "a-2-2", "b/a") for suffix in ("pdf", "png", "tif")
    ]
    sources = [source(path) for path in sorted(chance.sample(paths, 10))]
    expected = names_of(sources)
    assert len(set(expected.values())) == len(sources)

    standings = {}
    for number in chance.sample(range(4), 4):
        for path, name in names_of(sources, standings, f"{number}/4").items():
            assert name == expected.pop(path)
            standings[source(path).place.url] = Standing("v1", Status.READ, name)
    assert not expected


def test_numbered_files_spread_evenly():
    sources = [source(f"scan-{number}.pdf") for number in range(4000)]
    assert all(900 < len(names_of(sources, shard=f"{number}/4")) < 1100 for number in range(4))


def test_two_files_with_one_name_are_both_read_again():
    sources = [source("a-2.pdf"), source("a.png")]
    standings = {each.place.url: Standing("v1", Status.READ, "a-2") for each in sources}
    assert names_of(sources, standings) == {"a-2.pdf": "a-2", "a.png": "a"}


def test_no_key_or_record_leads_out_of_the_output():
    sources = [source("../../a.pdf"), source("b/./..pdf"), source("c.pdf")]
    standings = {sources[2].place.url: Standing("v0", Status.READ, "../c")}
    assert list(names_of(sources, standings).values()) == ["__/__/a", "b/_/document", "c"]


def test_outputs_among_the_inputs_are_not_listed(tmp_path):
    write_scan(tmp_path / "a.png", 101)
    with replaying() as server:
        parse("model", tmp_path, tmp_path, server=server.url, draw=True)
    State(Place.of("output", tmp_path / "out")).create()
    write_scan(tmp_path / "out/a_files/picture.png", 102)
    write_scan(tmp_path / "b_files/picture.png", 103)
    assert [each.relative_path for each in list_sources([tmp_path])] == ["a.png", "b_files/picture.png"]


def test_paths_and_urls_name_the_same_files(tmp_path):
    for name in "x/scan10.png", "x/scan9.png", "y/z/b.png":
        write_scan(tmp_path / name, 101)
    (tmp_path / "x/link.png").symlink_to(tmp_path / "y/z/b.png")
    (tmp_path / "x/loop").symlink_to(tmp_path)
    sources = list_sources([f"file://{tmp_path}/x/", tmp_path / "y/z/b.png", tmp_path / "x/scan9.png"])
    assert [(each.relative_path, each.shown_as) for each in sources] == [
        ("x/link.png", f"file://{tmp_path}/x/link.png"),
        ("x/scan9.png", f"file://{tmp_path}/x/scan9.png"),
        ("x/scan10.png", f"file://{tmp_path}/x/scan10.png"),
        ("y/z/b.png", f"{tmp_path}/y/z/b.png"),
    ]


def test_a_linked_file_changes_with_its_target(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/link.png").symlink_to(write_scan(tmp_path / "target.png", 101))
    [before] = list_sources([tmp_path / "in"])
    os.utime(tmp_path / "target.png", (1, 1))
    [after] = list_sources([tmp_path / "in"])
    assert before.version != after.version


def test_groups_are_bounded_by_files_and_by_bytes(state, ledger):
    sizes = [1, 1, 1, 1, 40 << 20, 20 << 20, 20 << 20]
    schedule = Schedule(state, ledger, [Task(source(f"{n}.pdf", size), "") for n, size in enumerate(sizes)])
    schedule.form_groups(max_files=3, worker_count=1)
    assert [len(schedule.take().tasks) for _ in range(schedule.waiting_count)] == [3, 1, 1, 1, 1]


def test_a_file_that_kills_whole_runs_is_set_aside(state, ledger):
    """Each schedule is dropped while the poison's group is under way, as when a pod runs out of memory."""
    tasks = [Task(source(name), name) for name in ("a.pdf", "poison.pdf", "z.pdf")]
    killed_groups = []
    while tasks:
        schedule = Schedule(state, ledger, tasks)
        schedule.form_groups(max_files=16, worker_count=1)
        while schedule.waiting_count:
            group = schedule.take()
            if any(task.name == "poison.pdf" for task in group.tasks):
                killed_groups.append(len(group.tasks))
                break
            schedule.finish(group, [task.entry(Status.READ) for task in group.tasks])
        ledger.refresh()
        tasks = [task for task in tasks if task.source.place.url not in ledger.standings()]

    schedule.close()
    assert killed_groups == [3, 3, 1, 1, 1]
    assert [entry.status for entry in ledger.entries()] == [Status.READ, Status.SET_ASIDE, Status.READ]
    assert state.attempts() == {}


def test_an_index_that_replaced_a_later_shard_s_is_written_again(state, ledger, tmp_path, monkeypatch):
    upload = Place.upload
    late = [Task(source("late.pdf"), "late").entry(Status.READ)]

    def end_another_shard_first(place, path):
        if late:
            state.commit([late.pop()])
            state.note_end("1-of-2")
        upload(place, path)

    monkeypatch.setattr(Place, "upload", end_another_shard_first)
    write_summaries(Place.of("output", tmp_path / "out"), state, ledger, None)
    assert list(index_of((tmp_path / "out/index.jsonl").read_text())) == ["late.pdf"]


def test_of_two_settings_that_come_at_once_one_is_refused(state, monkeypatch):
    write = Place.write

    def let_another_in_first(place, data):
        monkeypatch.undo()
        state.claim({"--dpi": 100})
        write(place, data)

    monkeypatch.setattr(Place, "write", let_another_in_first)
    with pytest.raises(InputError, match="another --dpi"):
        state.claim({"--dpi": 200})
    state.claim({"--dpi": 100})


def test_a_damaged_record_costs_only_its_group(state, ledger, tmp_path):
    state.commit([Task(source("a.pdf"), "a").entry(Status.READ)])
    (tmp_path / "out/.fastdeploy-vl/.corpus/groups/cut.jsonl").write_text('{"url": "s3://in/b')
    ledger.refresh()
    assert list(ledger.standings()) == ["s3://in/a.pdf"]


def test_the_first_format_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats/corpus-v1", tmp_path / "old")
    output = Place.of("output", tmp_path / "old")
    state = State(output)
    state.create()
    summaries = {name: (tmp_path / "old" / name).read_bytes() for name in ("index.jsonl", "fields.csv")}
    for name in summaries:
        (tmp_path / "old" / name).unlink()
    with contextlib.closing(Ledger(state)) as ledger:
        write_summaries(output, state, ledger, ["total"])
    assert {name: (tmp_path / "old" / name).read_bytes() for name in summaries} == summaries
