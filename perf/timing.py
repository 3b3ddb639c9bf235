"""Timing rivals in turns, so that all meet the same noise."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], Any]
Timer = Callable[[], float]  # runs a round, and returns the seconds that one call took


def on_cpu(calls: Sequence[Call], seconds: float) -> Timer:
    def timed(number: int) -> float:
        start = time.perf_counter()
        for i in range(number):
            calls[i % len(calls)]()
        return (time.perf_counter() - start) / number

    number = max(int(seconds / timed(1)), 1)
    return lambda: timed(number)


def _between_events(work: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3


def _run(calls: Sequence[Call], number: int) -> None:
    for i in range(number):
        calls[i % len(calls)]()


def _round_length(calls: Sequence[Call], seconds: float) -> int:
    _run(calls, len(calls))
    once = _between_events(lambda: _run(calls, len(calls))) / len(calls)
    return min(max(int(seconds / once), len(calls)), 100)


def eager(calls: Sequence[Call], seconds: float) -> Timer:
    """Calls one after another on a GPU, so the slower of host and device decides."""
    number = _round_length(calls, seconds)
    return lambda: _between_events(lambda: _run(calls, number)) / number


def in_graph(calls: Sequence[Call], seconds: float) -> Timer:
    """The same calls replayed from a CUDA graph: the device's time alone."""
    number, graph = _round_length(calls, seconds), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Results stay alive for a while, so that writes too move on past the L2 cache.
        recent: list[Any] = [None] * len(calls)
        for i in range(number):
            recent[i % len(calls)] = calls[i % len(calls)]()
    return lambda: _between_events(graph.replay) / number


def medians(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    times = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, map(statistics.median, zip(*times))))
