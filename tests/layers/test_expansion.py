"""Which slots MLA expands, and how a step is parted for that."""

import numpy as np
import pytest

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.layers.expansion import MAX_EXPANDED_KEYS, plan_expansion
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.selfcheck import SelfCheck

PUBLISHED = LatentHeads(16, None, 512, 128, 64, 128)


def plan(monkeypatch, lengths):
    monkeypatch.setattr(native, "has_gpu_kernel", lambda *_: True)
    step, tokens = SelfCheck()._step(lengths)
    return step, plan_expansion(PUBLISHED, step, to_tensor(np.arange(tokens, dtype=np.float32)[:, None]))


@pytest.mark.parametrize(
    ("lengths", "expanded"),
    [
        ([(500, 1)] * 80, []),
        ([(0, 63), (0, 64)], [64]),
        ([(4000, 100), (4000, 300)], [300]),
        ([(MAX_EXPANDED_KEYS, 900), (9000, 400), (9000, 500)], [400]),
    ],
)
def test_it_expands_where_that_is_cheaper_and_fits(monkeypatch, lengths, expanded):
    _, found = plan(monkeypatch, lengths)
    assert (found.part.step.seq_lens_this_time.tolist() if found else []) == expanded


def test_the_parts_cover_every_row_and_key(monkeypatch):
    step, found = plan(monkeypatch, [(9, 1), (70, 100), (3, 0), (200, 2), (0, 65)])
    rows = np.concatenate([part.cos_sin.numpy()[:, 0] for part in (found.part, found.rest)])
    assert rows[found.order.numpy()].tolist() == list(range(170))
    assert found.rest.step.cu_seqlens_q.tolist() == [0, 1, 1, 3]
    wanted = [s.blocks * 64 + s.offsets for s in step.sequences() if len(s.blocks) in (170, 65)]
    assert found.key_rows.tolist() == np.concatenate(wanted).tolist()
    assert found.cu_seqlens_k.tolist() == [0, 170, 235]
