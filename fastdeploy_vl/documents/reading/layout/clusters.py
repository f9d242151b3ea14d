"""Groups boxes that touch or nearly touch."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components

from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.documents.reading.layout.block import NotPlain

_MAX_BOXES = 3000  # A page with more parts is a map or a drawing, and comparing them all would be slow.


def clusters_of(boxes: Sequence[Box], max_gap: float) -> list[list[int]]:
    """Gives the indices of each group in which every box comes within `max_gap` pixels of another."""
    if len(boxes) > _MAX_BOXES:
        raise NotPlain("the page has too many parts")
    if not boxes:
        return []
    edges = np.array(boxes)
    starts_before_end = (edges[:, None, :2] < edges[:, 2:] + max_gap).all(2)
    count, labels = connected_components(starts_before_end & starts_before_end.T, directed=False)
    clusters: list[list[int]] = [[] for _ in range(count)]
    for index, label in enumerate(labels.tolist()):
        clusters[label].append(index)
    return clusters
