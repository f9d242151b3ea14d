"""What the CPU kernels can do with the head's panels besides the plain product."""

from dataclasses import dataclass

from paddle import Tensor

from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.matrix import Matrix


def columns(ids: Tensor, head: Matrix) -> Tensor:
    """[rows] int32 ids -> float32 [rows, in]: the embeddings of a model that ties them to its head."""
    return native.call("columns", head.tensor, ids, *_sizes(head))[0]


@dataclass(frozen=True)
class Sketch:
    """The head in 4 bits, which tells where the largest logit can be. See `FdvlBestLogits` in fdvl_ops.h."""

    head: Matrix
    words: Tensor
    variances: Tensor

    @classmethod
    def of(cls, head: Matrix) -> "Sketch":
        return cls(head, *native.call("sketch", head.tensor, *_sizes(head)))

    def best_logits(self, x: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], of which each row's largest is the head's own, and the others rough."""
        return native.call(
            "best_logits", x, self.head.tensor, self.words, self.variances, *_sizes(self.head)
        )[0]


def _sizes(head: Matrix) -> tuple[int, int, int]:
    return head.layout.in_features, head.layout.out_features, head.layout.tag
