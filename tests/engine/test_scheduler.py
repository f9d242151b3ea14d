from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.request import Job, Request
from fastdeploy_vl.engine.scheduler import MAX_LOGIT_ROWS, Scheduler
from fastdeploy_vl.inputs.embedding import Expansion
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.ops.step import BLOCK_SIZE


class Fake(Request):
    """Wants `count` rows of logits. Prompts of one `kind` differ in length, image and from `fork` on."""

    def __init__(self, length, count=1, kind=0, fork=1000, image=None, scoring=False, scope=b""):
        ids = [kind + (place >= fork) for place in range(length)]
        rows = np.arange(length)[image[1] : image[1] + 80] if image else []
        images = (PromptImage(0, Expansion(ids, rows, None), image[0], {}),) if len(rows) else ()
        super().__init__(Prompt(ids, images, scope), Job())
        self.left, self.scoring = count, scoring
        self.token_ids += [0] * (count - 1) * scoring

    def accept(self, logits):
        self.left -= 1
        self.answered = not self.left
        self.token_ids += [0] * (not self.scoring)

    def cache_entries(self, end):
        """Like keys and values, each depends on all that came before."""
        keys = {row: image.key for image in self.prompt.images for row in image.rows.tolist()}
        entries = [0]
        for place, token in enumerate(self.token_ids[:end]):
            entries.append(hash((entries[-1], token, keys.get(place))))
        return entries[1:]


class Simulation:
    def __init__(self, blocks, seqs=4, budget=1000, prefix_caching=True):
        self.scheduler = Scheduler(BlockManager(blocks, prefix_caching=prefix_caching), seqs, budget)
        self.cache = np.zeros((blocks, BLOCK_SIZE), np.int64)
        self.seqs, self.budget = seqs, budget
        self.slow_images = Counter()  # by key: for how many looks the encoder is still at it

    def has_features(self, _request, images):
        self.slow_images.subtract(image.key for image in images)
        self.encoding |= (missing := any(self.slow_images[image.key] >= 0 for image in images))
        return not missing

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self):
        self.encoding = False
        busy, chunks = self.busy, self.scheduler.schedule(self.has_features)
        assert bool(chunks or self.encoding) == busy
        assert len(self.scheduler.running) <= self.seqs
        assert sum(end - start for _, start, end in chunks) <= self.budget
        for request, start, end in chunks:
            assert start < end
            assert start <= request.next_logits
            blocks, offsets = np.divmod(np.arange(start, end), BLOCK_SIZE)
            self.cache[np.take(request.blocks, blocks), offsets] = request.cache_entries(end)[start:]
        for chunk in chunks:
            request, _, end = chunk
            assert self.cache[request.blocks].ravel()[:end].tolist() == request.cache_entries(end)
            assert chunk.logit_count <= MAX_LOGIT_ROWS
            if not request.finished:
                self.scheduler.blocks.mark_computed(request, end)
                for _ in range(chunk.logit_count):
                    request.accept(None)
                    request.next_logits += 1
        self.scheduler.retire()
        return chunks

    def run(self, *requests):
        self.scheduler.waiting += requests
        for _ in range(5000):
            if not (self.step() or self.encoding):
                break
        assert not self.busy
        assert self.scheduler.blocks.free == self.scheduler.blocks.count
        return [request.num_cached for request in requests]


requests = st.builds(
    Fake,
    length=st.sampled_from([1, 17, 63, 64, 65, 127, 128, 129, 186]),
    count=st.sampled_from([1, 2, 5, 70]),
    kind=st.integers(0, 1),
    fork=st.sampled_from([63, 64, 100, 1000]),
    image=st.none() | st.tuples(st.sampled_from([b"a", b"b"]), st.sampled_from([0, 1, 63, 64])),
    scoring=st.booleans(),
)


@given(
    st.builds(Simulation, st.integers(4, 7), st.integers(1, 4), st.sampled_from([7, 64, 300]), st.booleans()),
    st.lists(st.tuples(requests, st.integers(0, 4), st.none() | st.integers(0, 7)), min_size=3, max_size=8),
)
def test_the_cache_holds_the_right_tokens_and_every_request_ends(simulation, arrivals):
    cancelled = set()
    simulation.slow_images[b"a"] = 5
    for number, (request, steps, victim) in enumerate(arrivals):
        simulation.scheduler.waiting.append(request)
        for _ in range(steps):
            simulation.step()
        if victim is not None and victim <= number:
            arrivals[victim][0].job.cancel()
            cancelled.add(victim)
    simulation.run()
    assert all(request.left == 0 for n, (request, *_) in enumerate(arrivals) if n not in cancelled)


def test_the_youngest_is_preempted_and_resumes_before_newcomers():
    simulation = Simulation(2, seqs=2)
    old, young, newcomer = Fake(64, 3), Fake(60, 3, kind=1), Fake(1)
    simulation.scheduler.waiting += [old, young, newcomer]
    simulation.step()
    assert simulation.step() == [(old, 64, 65)]
    assert list(simulation.scheduler.waiting) == [young, newcomer]
    simulation.run()
    assert (simulation.scheduler.preemptions, young.left, young.num_cached) == (1, 0, 0)


def test_a_prefix_hit_leaves_a_token_to_compute():
    assert Simulation(8, seqs=1).run(Fake(128), Fake(128), Fake(129)) == [0, 64, 128]


def test_a_prefix_hit_ends_where_the_images_differ():
    images = [(b"a", 64), (b"b", 64), (b"a", 65), (b"a", 64)]
    assert Simulation(16).run(*(Fake(150, image=image) for image in images)) == [0, 64, 64, 128]


def test_eviction_takes_a_tail_before_its_head():
    assert Simulation(3, seqs=1).run(Fake(129), Fake(65, kind=1), Fake(129)) == [0, 0, 64]


def test_cache_scopes_share_no_block():
    assert Simulation(16, seqs=1).run(*(Fake(150, scope=scope) for scope in (b"a", b"b", b"", b"a"))) == [
        0,
        0,
        0,
        128,
    ]


def test_a_request_keeps_its_place_while_others_pass_its_image():
    simulation = Simulation(16, seqs=2)
    simulation.slow_images[b"a"] = 2
    page, first, second = Fake(100, image=(b"a", 0)), Fake(5, 70), Fake(5, 70)
    simulation.scheduler.waiting += [page, first, second]
    assert [[chunk.request for chunk in simulation.step()] for _ in range(4)] == [
        [first],
        [first],
        [first, page],
        [first, second],
    ]


@pytest.mark.parametrize(("streaming", "chunks"), [(True, [200, 200, 50]), (False, [450])])
def test_an_image_s_prompt_is_read_in_short_chunks_only_while_others_stream(streaming, chunks):
    simulation, page = Simulation(16), Fake(450, kind=1, image=(b"a", 0))
    simulation.scheduler.seconds_per_token, page.encoding_seconds = 1 / 1024, 5000 / 1024
    simulation.scheduler.waiting += [Fake(5, 70 if streaming else 1)]
    simulation.step()
    simulation.scheduler.waiting += [page]
    assert [
        end - start for _ in range(5) for request, start, end in simulation.step() if request is page
    ] == chunks
