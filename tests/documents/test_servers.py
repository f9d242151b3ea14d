"""Several servers of one model."""

import contextlib
import threading

import pytest

from fastdeploy_vl import InputError, parse, read_pages
from fastdeploy_vl.documents.backends import pool
from tests.documents.replaying import by_width, ending, replaying, write_pdf

WIDTHS = list(range(100, 108))


@pytest.fixture
def servers():
    with replaying() as first, replaying() as second:
        yield first, second


@pytest.fixture
def run(tmp_path):
    source = write_pdf(tmp_path / "a.pdf", WIDTHS)

    def run(*servers, **options):
        urls = [server.url for server in servers]
        return parse("model", source, tmp_path / "out", server=urls, dpi=72, check=False, **options)[0]

    return run


@pytest.mark.parametrize(
    "listings",
    [
        ({"identity": "one"}, {"identity": "other"}),
        ({"root": "runs/1/final"}, {"root": "runs/2/final"}),
        ({"identity": "one", "root": "makers/one"}, {"root": "makers/other"}),
        ({"id": "one.gguf"}, {"id": "other.gguf"}),
    ],
    ids=str,
)
def test_different_weights_are_refused(servers, run, listings):
    servers[0].listing, servers[1].listing = listings
    with pytest.raises(InputError, match="different models"):
        run(*servers)


def test_a_server_that_comes_back_with_other_weights_is_not_used(servers, run):
    server = servers[0]
    server.listing = {"root": "makers/one"}

    def restart(_request):
        server.listing = {"root": "makers/other"}
        server.answer = by_width
        return 500

    server.answer = restart
    document = run(server, batch_size=1)
    assert (document.pages, "changed its model" in document.errors[-1]) == ([], True)


@pytest.mark.parametrize(
    ("listings", "comparable"),
    [
        (({"identity": "one", "root": "/a"}, {"identity": "one", "root": "/b"}), True),
        (({"root": "makers/one"}, {"root": "makers/one/"}), True),
        (({"identity": "one", "root": "makers/one"}, {"root": "makers/one"}), True),
        (({"identity": "one"}, {}), False),
        (({}, {}), False),
    ],
    ids=str,
)
def test_leaving_a_server_out_reads_nothing_again(servers, run, listings, comparable, caplog):
    first, second = servers
    first.listing, second.listing = listings
    run(first, second)
    assert sorted(first.widths() + second.widths()) == WIDTHS
    assert ("do not all say which weights" in caplog.text) != comparable
    for chosen in ([first], [second], [second, first]):
        assert (run(*chosen).errors, first.requests, second.requests) == ([], [], [])


def test_new_weights_are_noticed_beside_a_server_that_tells_nothing(servers, run):
    first, second = servers
    for identity in ("one", "tuned"):
        first.listing = {"identity": identity}
        run(first, second)
        assert sorted(first.widths() + second.widths()) == WIDTHS


@contextlib.contextmanager
def hanging(server, after):
    """Makes the server fall silent, at once or `after` some text."""
    release = threading.Event()

    def answer(_request):
        yield from after
        release.wait(60)
        yield from ("Late.", ending("stop"))

    server.answer = answer
    try:
        yield
    finally:
        release.set()


@pytest.mark.parametrize("after", [[], ["Half a"]], ids=["at once", "in mid-reply"])
def test_a_sound_server_takes_over_from_one_that_hangs(servers, tmp_path, monkeypatch, caplog, after):
    monkeypatch.setattr(pool, "STALL_SECONDS", 0.2)
    hung, sound = servers
    source = write_pdf(tmp_path / "a.pdf", WIDTHS)
    with hanging(hung, after):
        pages = read_pages("model", source, server=[hung.url, sound.url], dpi=72, batch_size=2, check=False)
        assert [page.markdown for page in pages] == [f"Width {width}." for width in WIDTHS]
    # The first two pages are asked for side by side, so either may reach the hung server. No other page does.
    assert hung.widths() in ([100], [101])
    assert sound.widths() == WIDTHS
    assert f"{hung.url}/v1 has been silent" in caplog.text


def test_a_slow_server_keeps_its_page_if_no_other_does_better(servers, run, monkeypatch):
    monkeypatch.setattr(pool, "STALL_SECONDS", 0.2)
    slow, broken = servers
    taken_over = threading.Event()
    slow.answer = lambda request: taken_over.wait(60) and by_width(request)
    broken.answer = lambda _request: taken_over.set() or 500
    assert (run(slow, broken, pages="1").markdown.read_text(), slow.widths()) == ("Width 100.\n", [100])


def test_servers_that_each_swallow_a_request_take_over_from_each_other(servers, run, monkeypatch):
    monkeypatch.setattr(pool, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(pool, "_REST_SECONDS", 0.2)
    release = threading.Event()

    def swallowing(server, index):
        def answer(request):
            if server.requests.index(request) == index:
                while not release.wait(0.05):
                    yield ""  # Empty chunks are no sign of progress.
            yield from (by_width(request), ending("stop"))

        return answer

    for index, server in enumerate(servers):
        server.answer = swallowing(server, index)
    (deadline := threading.Timer(30, release.set)).start()
    document = run(*servers, batch_size=2)
    ended_in_time = not release.is_set()
    deadline.cancel()
    release.set()
    assert (len(document.pages), ended_in_time) == (len(WIDTHS), True)


def test_pages_stay_valid_while_servers_are_exchanged_one_by_one(servers, run):
    first, second = servers
    with replaying() as third:
        run(first)
        first.requests = []
        for chosen in ([first, second], [second, third], [third]):
            assert (run(*chosen).errors, first.requests, second.requests, third.requests) == ([], [], [], [])
