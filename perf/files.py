"""`save` and `load` beside the safetensors library doing the same work."""

import ctypes
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import tritonops

_TENSORS = 64


def compare(size_bytes: int, folder: str | os.PathLike[str], repeats: int) -> list[dict[str, Any]]:
    """The median time and the peak extra host memory of each workload, for each peer.

    Saves are flushed to disk. Loads read from the page cache and own their memory. Extra memory is
    anonymous memory beyond the tensors given or returned, so it leaves out the page cache.
    """
    state = {f"layer{i}.weight": torch.randn(size_bytes // _TENSORS // 4) for i in range(_TENSORS)}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    rows = []
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        # For each peer: the work, and how to get from its result the tensors to check.
        workloads: dict[str, dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]] = {
            "save": {
                "tritonops": (lambda: tritonops.save(state, ours), lambda _: load_file(ours)),
                "safetensors": (lambda: _save_flushed(state, theirs), lambda _: load_file(theirs)),
            },
            "load": {
                "tritonops": (lambda: tritonops.load(ours), dict),
                "safetensors": (lambda: {k: v.clone() for k, v in load_file(theirs).items()}, dict),
            },
        }
        workloads["load into"] = {
            "tritonops": (lambda: tritonops.load(ours, into=target), dict),
            "safetensors": (lambda: _load_revocably(theirs, target), dict),
        }
        for workload, peers in workloads.items():
            seconds: dict[str, list[float]] = {peer: [] for peer in peers}
            extra = {}
            for peer, (work, tensors_of) in peers.items():  # also the warm-up
                for tensor in target.values():
                    tensor.zero_()
                result, extra[peer] = _with_peak_memory(work)
                _check(tensors_of(result), state, f"{workload} by {peer}")
                del result
            for _ in range(repeats):
                for peer, (work, _) in peers.items():  # in turns, so that both meet the same disk
                    start = time.perf_counter()
                    result = work()
                    seconds[peer].append(time.perf_counter() - start)
                    del result
            returned = sum(t.nbytes for t in state.values()) if workload == "load" else 0
            rows += [
                {
                    "workload": workload,
                    "peer": peer,
                    "seconds": statistics.median(seconds[peer]),
                    "extra_host_bytes": max(extra[peer] - returned, 0),
                }
                for peer in peers
            ]
    return rows


def _save_flushed(state: dict[str, torch.Tensor], path: Path) -> None:
    save_file(state, path)
    for written in (path, path.parent):
        descriptor = os.open(written, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _load_revocably(path: Path, target: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy into `target`, holding its old values until the end, as all-or-nothing requires."""
    previous = []
    for name, tensor in load_file(path).items():
        previous.append(target[name].clone())
        target[name].copy_(tensor)
    return target


def _check(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], what: str) -> None:
    if actual.keys() != expected.keys() or not all(actual[k].equal(expected[k]) for k in expected):
        raise AssertionError(f"{what} gave other tensors than were saved")


def _anonymous_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _with_peak_memory(work: Callable[[], Any]) -> tuple[Any, int]:
    """The result of `work`, and the most that this process's own memory grew meanwhile."""
    ctypes.CDLL(None).malloc_trim(0)  # freed blocks that malloc kept would hide the growth
    samples, done = [_anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(_anonymous_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    return result, max(*samples, _anonymous_bytes()) - samples[0]
