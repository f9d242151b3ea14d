"""Times work on the GPU, from CUDA graphs and with a cold L2 cache."""

import functools
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch

Work = Callable[[], object]
_CALLS = 8  # A sample has this many calls.
_SAMPLES = 11  # The median of this many samples counts.


def _capture(work: Work) -> torch.cuda.CUDAGraph:
    """Returns a graph of `work`, which must have run before, so that it has nothing left to load."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


class Timer:
    """Times work on a GPU. It evicts the L2 cache before every call."""

    def __init__(self) -> None:
        # On other GPUs torch's grouped product reads its offsets on the host, which no graph can hold.
        self.graphs_grouped_products = torch.cuda.get_device_capability()[0] in (9, 10)
        # These floats fill the cache four times. They are only read, as dirty lines slow the next kernel.
        self._filler = torch.randn(torch.cuda.get_device_properties(0).L2_cache_size, device="cuda")

    def seconds(self, work: Work, *, graphed: bool = True) -> float:
        """Returns the time of one call, without that of the evictions between the calls."""
        with_work = self._sample(work, graphed)
        evictions_alone = self._sample(lambda: None, graphed)
        return (with_work - evictions_alone) / _CALLS

    @functools.cached_property
    def copy_bandwidth(self) -> float:
        """Returns the bytes read plus written per second, by the driver's copy or a kernel's if faster."""
        source = torch.randn(2**28, device="cuda")
        target = torch.empty_like(source)
        by_driver = self.seconds(lambda: target.copy_(source), graphed=False)
        by_kernel = self.seconds(lambda: torch.neg(source, out=target))
        return float(2 * source.nbytes / min(by_driver, by_kernel))

    def _sample(self, work: Work, graphed: bool) -> float:
        """Returns the median seconds of a sample, which has an eviction before each call."""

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
        milliseconds = [start.elapsed_time(end) for start, end in pairwise(marks)]
        return float(statistics.median(milliseconds)) / 1000


class HostTimer:
    """Times work on the emulator, by the host's clock."""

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
