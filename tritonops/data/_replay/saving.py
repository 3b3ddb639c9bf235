"""The calls of a `ReplayBuffer` that save and restore it."""

from copy import deepcopy
from threading import RLock
from typing import Any, Self

import torch
from torch import Tensor

from tritonops._checkpoint.borrowing import lend
from tritonops._checkpoint.owners import owned
from tritonops._ops.replay.writing import forget
from tritonops._runtime.atomic import commit
from tritonops._runtime.internals.dispatch import mark_static
from tritonops._tensors.static import static_copy
from tritonops.data._replay.calls import BufferCalls
from tritonops.data._replay.keys import KeyCalls
from tritonops.data._replay.state import contents_of, flattened, make_state, read_header, restoring
from tritonops.data._replay.storage import Options, Storage

_CPU = torch.device("cpu")
_PICKLED = ("device", "frame_stack", "convert", "augment", "state")  # less their underscore


class StateCalls(KeyCalls):
    _frame_stack: Any
    _convert: Any
    _augment: Any
    _resumed: bool  # the steps are where a saved state was, and none has come since

    @property
    def device(self) -> torch.device | None:
        """Where the steps are, or will be."""
        return self._device if self._storage is None else self._storage.device

    def __getstate__(self) -> dict[str, Any]:
        """Its arguments and tensors, so that no private class is named."""
        others, storage = dict(vars(self)), self._storage
        for name in ("_options", "_storage", "_calls", "_resumed", "_lock"):
            del others[name]
        return {
            **{name: others.pop("_" + name) for name in _PICKLED},
            "options": tuple(self._options),
            "steps": storage and (storage.example(), storage.tensors),
            "attributes": others,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"] | {"_" + key: pickled[key] for key in _PICKLED})
        self._options, self._storage, self._calls = Options(*pickled["options"]), None, None
        self._lock, self._resumed = RLock(), bool(pickled["steps"]) and self._device is None
        if pickled["steps"]:
            example, tensors = pickled["steps"]
            nests = example["obs"], example["action"], example.get("extras")
            self._storage = self._storage_for(tensors[0].device, *nests, tensors)
            self._calls = self._calls_for(self._storage, self._state)
            mark_static(self._state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with self._lock:
            self._begin()
            twin.__setstate__(deepcopy(self.__getstate__(), memo))
        return twin

    def state_dict(self, *, whole: bool = False) -> dict[str, Any]:
        """A snapshot of the steps, priorities and random state. Synchronises with the GPU.

        The steps' fields are copied to host memory; rewards, flags and priorities are copied on the
        device. `tritonops.load(path, into=buffer.state_dict())` loads the buffer itself.

        Args:
            whole: Return the buffer's own tensors, as a module does, without copying or
                synchronising. Their shapes never change, so a tool can load into them in place.

        Returns:
            A dict for `load_state_dict`, which `tritonops.save` and `torch.save` can write.

        Examples:
            >>> tritonops.data.ReplayBuffer(8).state_dict()["options"]["steps"]
            8
        """
        with self._lock:
            self._begin(waits=not whole)
            storage, shared = self._storage, lend(self._lock)
            contents = contents_of(storage, self._options, whole, shared) if storage else {}
            contents |= {"columns": deepcopy(self._columns)} if self._columns else {}
            return owned(make_state(self._options, self._state, contents, whole), self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved buffer, atomically and on any device. Synchronises with the GPU.

        Args:
            state: From a buffer of any rank with the same `num_envs`, sharing and `priority_alpha`.
                `n_step`, `gamma`, `convert` and `augment` may differ. This buffer may be larger
                than the saved one: keys stay valid, and prioritised draws then agree only in
                distribution. An inconsistent state is refused, as is one with other fields after a
                capture.

        Examples:
            >>> buffer, resumed = tritonops.data.ReplayBuffer(8), tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> resumed.load_state_dict(buffer.state_dict())
            >>> len(resumed)
            1
        """
        with self._lock:
            self._begin(waits=True)
            writes = self._loading(state := flattened(state))
            commit([*writes, (setattr, self, "_columns", deepcopy(state.get("columns", {})))])

    def _loading(self, state: Any) -> list[tuple[Any, ...]]:
        """The writes, in place if possible: a graph may hold the tensors, and two may not fit."""
        rng_state, storage = read_header(state, self._options, self._state), self._storage
        if "ring" not in state:
            if storage and self._is_captured():
                return [*forget(storage.ledger, keys_too=True), (self._state.copy_, rng_state)]
            return self._becoming(None, static_copy(_CPU, rng_state), None, False)
        ours, writes = self._state, []
        if storage is None or not storage.is_like(state["example"]):
            if self._is_captured():
                raise ValueError(
                    "state has other fields, shapes or dtypes than this buffer, whose memory a "
                    "CUDA graph uses; load it into a new ReplayBuffer, and capture that"
                )
            device = self.device or state["ring"]["cursors"].device
            nests = map(state["example"].get, ("obs", "action", "extras"))
            storage = self._storage_for(device, *nests)
            ours = static_copy(storage.device, rng_state)
            resumed = self.device is None or self._resumed
            writes = self._becoming(storage, ours, self._calls_for(storage, ours), resumed)
        return [*restoring(state, storage, self._options), (ours.copy_, rng_state), *writes]

    def _is_captured(self) -> bool:
        return self._calls is not None and self._calls.monitor.captured

    def _becoming(
        self, storage: Storage | None, state: Tensor, calls: BufferCalls | None, resumed: bool
    ) -> list[tuple[Any, ...]]:
        """The writes that give this buffer other tensors."""
        new = {"_storage": storage, "_state": state, "_calls": calls, "_resumed": resumed}
        return [(vars(self).update, new)]

    def _storage_for(self, device: torch.device, *nests: Any) -> Storage:
        per_field = (self._frame_stack, self._convert, self._augment)
        return Storage(self._options, *per_field, device, *nests)

    def _calls_for(self, storage: Storage, state: Tensor) -> BufferCalls:
        calls = BufferCalls(storage, state, self._options.frames)
        calls.configure(self.gamma, self.n_step)
        return calls
