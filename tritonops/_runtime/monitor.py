"""What the host knows, without waiting, about the GPU's work on a replay buffer or a layer.

The last word of such an object's `state` tensor records bad values. A kernel that writes it also
writes a word of pinned host memory, which every later call looks at. Operators find the `Monitor`
by the address of `state`, so compiled code reports too, and no exported program holds an address.
"""

import ctypes
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tritonops._core.layout import Layout
from tritonops._runtime.accelerator import stream_handle
from tritonops._runtime.call import Call
from tritonops._runtime.graphs import GraphMemory, keep_for_graph
from tritonops._runtime.upload import pinned

_PAGE_WORDS = 512
# No word is freed or used twice: a queued kernel may write it after its object has gone.
_pages: list[Tensor] = []
_unused: deque[Tensor] = deque()
_monitors: dict[int, Callable[[], "Monitor | None"]] = {}  # weak references, by state address


def _forget(address: int, dead: object) -> None:
    if _monitors.get(address) is dead:
        del _monitors[address]


def _host_word(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        if device.type == "cpu":
            return torch.zeros(1, dtype=torch.int64, device="cpu")
        if not _unused:
            _pages.append(page := pinned((_PAGE_WORDS,), torch.int64, device).zero_())
            _unused.extend(page.split(1))
        return _unused.pop()


class Monitor:
    """Raises recorded errors, orders calls on different streams, and notices a graph's capture.

    `describe` makes the error's message from the record. `memory` is all that a graph of the
    owner's calls must keep alive. Neither may refer to the owner.
    """

    def __init__(self, state: Tensor, describe: Callable[[int], str], memory: object) -> None:
        self.state, self.describe, self.memory = state, describe, memory
        self._graph_memory: Callable[[], GraphMemory | None] = lambda: None
        self._gpu: int | None = None
        self._word, self._address, self._handle = ctypes.c_int64(), 0, 0
        self._cleared: torch.cuda.Event | None = None
        if type(state) is not Tensor or not (state.is_cpu or state.is_cuda):
            return
        self._host = _host_word(state.device)
        self._address = self._host.data_ptr()
        self._word = ctypes.c_int64.from_address(self._address)
        if state.is_cuda:
            self._gpu, self._stream = state.device.index, torch.cuda.current_stream(state.device)
            self._handle = self._stream.cuda_stream
        self.mirror()
        _monitors[state.data_ptr()] = ref(self, partial(_forget, state.data_ptr()))

    @property
    def captured(self) -> bool:
        """Whether a CUDA graph that still exists holds addresses in `memory`."""
        return self._graph_memory() is not None

    def poll(self) -> None:
        """Begin a call: follow the previous one's stream, and raise an error that has arrived."""
        if is_compiling():
            return
        if self._gpu is not None and (stream_handle(self._gpu) or self._handle):
            if torch.cuda.is_current_stream_capturing():  # which the default stream never is
                keep_for_graph(lease := self._graph_memory() or GraphMemory(self.memory))
                self._graph_memory = ref(lease)
                return
            if stream_handle(self._gpu) != self._handle:
                stream = torch.cuda.current_stream(self._gpu)
                stream.wait_stream(self._stream)
                self._stream, self._handle = stream, stream.cuda_stream
        if self._word.value and (self._cleared is None or self._cleared.query()):
            self._raise(self._word.value)

    def check(self) -> None:
        """Begin a call that waits, and so raise any error of the work before it."""
        self.poll()
        if not self.state.is_meta:
            self._raise(int(self.state[-1]))

    def mirror(self) -> None:
        """Copy the record to the host, in stream order."""
        if self._address:
            self._host.copy_(self.state[-1:], non_blocking=True)

    def _raise(self, record: int) -> None:
        """Clearing is queued too, so one error stands for all the work that was queued before."""
        if not record:
            return
        self.state[-1:].zero_()
        self.mirror()
        if self._gpu is not None:
            self._cleared = self._stream.record_event()
        raise ValueError(self.describe(record))


def _polled(state_address: int) -> int:
    """Every call runs this, so it tests for itself whether `poll` has anything to do."""
    if state_address not in _monitors or (monitor := _monitors[state_address]()) is None:
        return 0
    gpu = monitor._gpu
    if monitor._word.value or monitor._handle or (gpu is not None and stream_handle(gpu)):
        monitor.poll()
    return monitor._address


def host_record(call: Call, state: Layout | None) -> Any:
    """For a plan: makes each call `poll`, and gives the host word's address, or 0 if none."""
    return 0 if state is None else call.each_time(_polled, call.address_of(state.tensor))


def monitored(reference: Callable[..., Any], state_in: Callable[[Any], Any]) -> Callable[..., Any]:
    """The same for an operator's torch reference. `state_in` finds the state in its arguments."""

    def run(*args: Any) -> Any:
        state = state_in(args)
        found = None if state is None else _monitors.get(state.data_ptr())
        if found is None or (monitor := found()) is None:
            return reference(*args)
        monitor.poll()
        result = reference(*args)
        monitor.mirror()
        return result

    return run
