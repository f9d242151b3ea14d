"""Times work on the GPU, from CUDA graphs and with a cold L2 cache."""

import functools
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch

Work = Callable[[], object]
_CALLS, _SAMPLES = 8, 11  # calls in a sample; samples, of which the median counts


def _capture(work: Work) -> torch.cuda.CUDAGraph:
    """`work` must have run before, so that it has nothing left to load."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


class Timer:
    def __init__(self) -> None:
        # On other GPUs torch's grouped product reads its offsets on the host, which no graph can hold.
        self.graphs_grouped_products = torch.cuda.get_device_capability()[0] in (9, 10)
        # Floats, so four times the cache. They are only read: dirty lines would slow the next kernel.
        self._filler = torch.randn(torch.cuda.get_device_properties(0).L2_cache_size, device="cuda")

    def seconds(self, work: Work, *, graphed: bool = True) -> float:
        """Of one call: the time of evictions with calls between them, less that of the evictions alone."""
        return (self._sample(work, graphed) - self._sample(lambda: None, graphed)) / _CALLS

    @functools.cached_property
    def copy_bandwidth(self) -> float:
        """Bytes read plus bytes written per second, by the faster of the driver's copy and a kernel's."""
        source = torch.randn(2**28, device="cuda")
        target = torch.empty_like(source)
        by_driver = self.seconds(lambda: target.copy_(source), graphed=False)
        by_kernel = self.seconds(lambda: torch.neg(source, out=target))
        return float(2 * source.nbytes / min(by_driver, by_kernel))

    def _sample(self, work: Work, graphed: bool) -> float:
        def calls() -> None:
            for _ in range(_CALLS):
                self._filler.sum()
                work()

        calls()
        run = _capture(calls).replay if graphed else calls
        run()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_SAMPLES + 1)]
        marks[0].record()
        for mark in marks[1:]:
            run()
            mark.record()
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))) / 1000


class HostTimer:
    """For the emulator."""

    graphs_grouped_products = False

    def seconds(self, work: Work, *, graphed: bool = True) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    @functools.cached_property
    def copy_bandwidth(self) -> float:
        source = torch.ones(2**22)
        return float(2 * source.nbytes / self.seconds(source.clone))


@functools.cache
def timer_for(device: str) -> Timer | HostTimer:
    return Timer() if device == "cuda" else HostTimer()
