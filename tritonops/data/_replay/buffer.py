"""`ReplayBuffer`: experience that is stored, sampled and trained on without leaving the device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tritonops._checkpoint.owners import owned
from tritonops._core.checks import bounded, warn_of_no_effect, whole_number
from tritonops._ops.replay.state import (
    FAULTS,
    TOTAL,
    Ledger,
    NotAStackError,
    describe_faults,
)
from tritonops._ops.replay.writing import forget
from tritonops._ops.sampling.random import resolve_seed
from tritonops._runtime.atomic import commit
from tritonops._runtime.backend import on_host
from tritonops._runtime.internals import mark_static
from tritonops._runtime.upload import upload, upload_all
from tritonops._tensors.foreign import readable, reading
from tritonops._tensors.lasting import lasting_copy
from tritonops.data._fields import copied_nest, flatten, stack_rows
from tritonops.data._released import buffer_pickle
from tritonops.data._replay import inputs
from tritonops.data._replay.calls import BufferCalls
from tritonops.data._replay.inputs import Lead
from tritonops.data._replay.keys import KeyCalls
from tritonops.data._replay.state import flattened, make_state, read_header, restoring
from tritonops.data._replay.storage import Options, Storage

_CPU = torch.device("cpu")
_ONLY_AT_FIRST = ("share_next_obs", "frame_stack", "priority_alpha", "convert", "augment", "seed")
_PICKLED = ("device", "frame_stack", "convert", "augment", "state")  # less their underscore


def _cannot_raise(device: torch.device) -> bool:
    """Whether adding would only record a bad value."""
    return device.type != "meta" and not on_host(device)


class ReplayBuffer(KeyCalls):
    """Holds the latest steps of each environment on one device, and samples them there.

    Shapes and dtypes come from the first step. After it, no call waits for the GPU unless it says
    so, and a call that fails or is interrupted changes nothing.

    Args:
        capacity: The most steps held. Each environment has `capacity // num_envs`.
        num_envs: The leading dim of everything given to `add`.
        device: Where the steps are kept. By default, where `obs` is.
        n_step: The most steps that a sampled transition spans.
        gamma: Their discount.
        share_next_obs: Store each observation once.
        frame_stack: Each field of `obs` is this many frames along its first axis, and slides by
            one a step. Each frame is stored once. A dict or tuple that mirrors `obs` names the
            fields that are stacks, and the others are stored once a step.
        priority_alpha: From 0 to 4. Turns on proportional prioritised replay.
        convert: A `Convert`, or a nest of them that mirrors `obs`, for sampled observations.
        augment: The same of `Augment`s. `obs` and `next_obs` get separate draws, and the steps of a
            window share one.
        seed: Of the draws. By default it comes from torch's generator.

    Example:
        >>> buffer = tritonops.data.ReplayBuffer(100, num_envs=2)
        >>> obs, done = torch.zeros(2, 4), [False, False]
        >>> buffer.add(obs, [0, 1], [1.0, 1.0], obs + 1, done, done)
        >>> buffer.sample(32).next_obs.shape
        torch.Size([32, 4])
    """

    def __init__(
        self,
        capacity: int,
        *,
        num_envs: int = 1,
        device: torch.device | str | int | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        share_next_obs: bool = False,
        frame_stack: Any = None,
        priority_alpha: float | None = None,
        convert: Any = None,
        augment: Any = None,
        seed: int | None = None,
    ) -> None:
        self.capacity = whole_number("capacity", capacity, 1, 2**31 - 1)
        self.num_envs = whole_number("num_envs", num_envs, 1)
        self.n_step = whole_number("n_step", n_step, 1)
        self.gamma = bounded("gamma", gamma, 1)
        frames, self._frame_stack = int(bool(share_next_obs)), None
        if frame_stack is not None:
            frames, self._frame_stack = inputs.frames_of(frame_stack)
        if priority_alpha is not None:
            priority_alpha = bounded("priority_alpha", priority_alpha, 4)
        steps, needed = self.capacity // self.num_envs, max(self.n_step, frames)
        if steps < needed:
            raise ValueError(
                f"capacity is {capacity}, which gives each of {num_envs} environments {steps} "
                f"steps; n_step={n_step} and frame_stack={frame_stack} need {needed}"
            )
        self._options = Options(steps, self.num_envs, frames, priority_alpha)
        self._device = None if device is None else torch.device(device)
        self._convert, self._augment = map(copied_nest, (convert, augment))
        self._state = torch.tensor([resolve_seed(seed), 0, 0], device="cpu")
        self._storage, self._calls = None, None
        self._resumed = False  # the steps are where a saved state was, and none has come since

    def __setattr__(self, name: str, value: Any) -> None:
        if "_resumed" not in vars(self):  # it is being made
            pass
        elif name == "gamma":
            value = bounded(name, value, 1)
        elif name == "n_step":
            value = whole_number(name, value, 1, self._options.steps)
        elif name in ("capacity", "num_envs"):
            return None if value == vars(self)[name] else warn_of_no_effect(self, name)
        elif name in _ONLY_AT_FIRST and type(self) is ReplayBuffer:  # a subclass may keep them
            warn_of_no_effect(self, name)
        return super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Its arguments and tensors, so that no private class is named."""
        others, storage = dict(vars(self)), self._storage
        for name in ("_options", "_storage", "_calls", "_resumed"):
            del others[name]
        return {
            **{name: others.pop("_" + name) for name in _PICKLED},
            "options": tuple(self._options),
            "steps": storage and (storage.example(), storage.tensors),
            "attributes": others,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = buffer_pickle(pickled)
        vars(self).update(pickled["attributes"] | {"_" + key: pickled[key] for key in _PICKLED})
        self._options, self._storage, self._calls = Options(*pickled["options"]), None, None
        self._resumed = bool(pickled["steps"]) and self._device is None
        if pickled["steps"]:
            example, tensors = pickled["steps"]
            nests = example["obs"], example["action"], example.get("extras")
            self._storage = self._storage_for(tensors[0].device, *nests, tensors)
            self._calls = BufferCalls(self._storage, self._state, self._options.frames)
            mark_static(self._state)

    @property
    def device(self) -> torch.device | None:
        """Where the steps are, or will be."""
        return self._device if self._storage is None else self._storage.device

    @property
    def nbytes(self) -> int:
        """The memory that the buffer holds, all of it from the first `add` on."""
        return sum(tensor.nbytes for tensor in self._storage.tensors) if self._storage else 0

    def __len__(self) -> int:
        """The number of steps held. Waits for the GPU."""
        return int(Ledger(*self._storage.ledger).cursors[TOTAL, -1]) if self._storage else 0

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        keep: Any = None,
        extras: dict[Any, Any] | None = None,
    ) -> None:
        """Store a step of each environment. All values have the leading dim `num_envs`.

        With shared observations, an `obs` that is not the last `next_obs` starts a new episode,
        and the step before it counts as truncated.

        Args:
            obs, action, next_obs: Tensors or arrays, or dicts or tuples of them. A list of
                `num_envs` arrays that are alike is stacked.
            reward, terminated, truncated: A number for each environment.
            keep: False for the environments to skip.
            extras: A dict of further fields.

        Example:
            >>> buffer = tritonops.data.ReplayBuffer(8, num_envs=2)
            >>> obs = np.zeros((2, 3))
            >>> buffer.add(obs, [0, 1], [0.5, 1], obs, [0, 0], [0, 0], keep=[True, False])
            >>> len(buffer)
            1
        """
        step = [reward, terminated, truncated]
        if keep is not None:
            step.append(keep)
        calls, nests = self._calls, [obs, next_obs, action]
        try:
            if not is_dynamo_compiling() and calls and calls.add_again(nests, extras, step):
                return
        except NotAStackError as error:
            assert self._storage
            raise error.named(self._storage.names) from None
        vectors = [inputs.per_env(*each, self.num_envs) for each in zip(step, inputs.STEP_NAMES)]
        self._check_and_add([obs, next_obs, action, extras], step, vectors, ())

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        keep: Any = None,
        extras: dict[Any, Any] | None = None,
    ) -> None:
        """Store T steps of each environment at once, as T calls of `add` would.

        Args:
            obs, action, reward, next_obs, terminated, truncated, keep, extras: As in `add`, with
                the leading dims `(T, num_envs)`. With one environment, a `reward` of shape `(T,)`
                says that no field has the second. A list of T arrays that are alike is stacked.

        Example:
            >>> buffer = tritonops.data.ReplayBuffer(100, share_next_obs=True)
            >>> states, zeros = torch.randn(51, 4), torch.zeros(50)
            >>> buffer.extend(states[:-1], zeros, zeros, states[1:], zeros, zeros)
            >>> len(buffer)
            50
        """
        step = [reward, terminated, truncated] + ([] if keep is None else [keep])
        lead, tables = inputs.per_step(step, self.num_envs)
        self._check_and_add([obs, next_obs, action, extras], step, tables, lead)

    def end_episodes(self, mask: Any = None) -> None:
        """Mark the newest step of some environments as truncated, as before a reset of your own.

        Args:
            mask: True for each environment whose episode ends. By default all end.

        Example:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 1.0, [[1.0]], False, False)
            >>> buffer.end_episodes()
            >>> buffer.sample(1).truncated
            tensor([True])
        """
        flags = [] if mask is None else [inputs.per_env(mask, "mask", self.num_envs)]
        if self._storage and self._calls:
            with reading([mask], flags):
                uploaded = upload(flags[0], self._storage.device, "mask") if flags else None
                self._calls.end_episodes.call(self._storage.ledger, uploaded)

    def clear(self) -> None:
        """Forget all steps and the highest priority. Memory, graphs and compiled code stay valid.

        Keys from before are stale. The draws go on, and do not start again.

        Example:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> buffer.clear()
            >>> len(buffer)
            0
        """
        if self._storage:
            forget(self._storage.ledger)

    def check(self) -> None:
        """Raise `ValueError` if the GPU has met a bad value since the last check. Waits.

        With shared observations it also warns if most steps do not follow one another.

        Example:
            >>> tritonops.data.ReplayBuffer(8).check()
        """
        faults = int(self._state[FAULTS])
        if self._storage and self._options.frames:
            inputs.warn_if_truncated(Ledger(*self._storage.ledger).flags, len(self))
        if not faults:
            return
        found = describe_faults(faults, self._storage.groups[0].names() if self._storage else [])
        self._state[FAULTS:].zero_()
        raise ValueError(f"an earlier call skipped rows: {found}")

    def state_dict(self, *, whole: bool = False) -> dict[str, Any]:
        """All steps, priorities and random state. Waits for the GPU.

        While at most three quarters of the buffer's memory are in use, it holds copies of the steps
        alone, in host memory. After that it holds the buffer's own tensors, as a module's does.

        Args:
            whole: Always give the buffer's own tensors, without waiting. Their shapes never change,
                so a tool can load into them in place.

        Returns:
            A dict for `load_state_dict`, which `tritonops.save` and `torch.save` can write.

        Example:
            >>> tritonops.data.ReplayBuffer(8).state_dict()["options"]["steps"]
            8
        """
        return owned(make_state(self._options, self._state, self._storage, whole), self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Become the saved buffer, or raise and stay as it is. Waits for the GPU.

        Args:
            state: From a buffer with the same `num_envs`, sharing and `priority_alpha`, and a
                capacity that is the same or smaller.

        Example:
            >>> buffer, resumed = tritonops.data.ReplayBuffer(8), tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> resumed.load_state_dict(buffer.state_dict())
            >>> len(resumed)
            1
        """
        state = flattened(state)
        words, storage = read_header(state, self._options, self._state), self._storage
        if "ring" not in state:
            commit(self._becoming(None, lasting_copy(_CPU, words), None, False))
            return
        # In place where it can be: a graph may hold the tensors, and two copies may not fit.
        ours, writes = self._state, []
        if storage is None or not storage.is_like(state["example"]):
            device = self.device or state["ring"]["cursors"].device
            nests = map(state["example"].get, ("obs", "action", "extras"))
            storage = self._storage_for(device, *nests)
            ours = lasting_copy(storage.device, words)
            calls = BufferCalls(storage, ours, self._options.frames)
            writes = self._becoming(storage, ours, calls, self.device is None or self._resumed)
        commit([*restoring(state, storage, self._options), (ours.copy_, words), *writes])

    def _becoming(
        self, storage: Storage | None, state: Tensor, calls: BufferCalls | None, resumed: bool
    ) -> list[tuple[Any, ...]]:
        """The writes that give this buffer other tensors."""
        new = {"_storage": storage, "_state": state, "_calls": calls, "_resumed": resumed}
        return [(vars(self).update, new)]

    def _new_storage(self, nests: list[Any], lead: Lead) -> Storage:
        obs, _, action, extras = nests
        named, count = {"obs": obs, "action": action}, (lead and lead[0]) or self.num_envs
        named |= {"extras": extras} if extras else {}
        named = {name: stack_rows(nest, name, count) for name, nest in named.items()}
        if lead:
            named = {k: inputs.like_one_step(x, k, lead, self.num_envs) for k, x in named.items()}
        first = flatten(named["obs"], "obs")
        device = self._device or readable(first.values[0], first.names[0]).device
        return self._storage_for(device, named["obs"], named["action"], named.get("extras"))

    def _storage_for(self, device: torch.device, *nests: Any) -> Storage:
        per_field = (self._frame_stack, self._convert, self._augment)
        return Storage(self._options, *per_field, device, *nests)

    def _check_and_add(
        self, nests: list[Any], numbers: list[Any], step: list[Tensor], lead: Lead
    ) -> None:
        """`step` is the `numbers` as tensors. Only many steps have a `lead`."""
        _, next_obs, _, extras = nests
        if next_obs is None:
            raise TypeError("next_obs is None; give it, and share_next_obs=True to store it once")
        if extras is not None and not isinstance(extras, Mapping):
            raise TypeError(f"extras is a {type(extras).__name__}; give a dict of fields")
        storage, frames = self._storage or self._new_storage(nests, lead), self._options.frames
        items = storage.take(nests, lead)
        checked = storage.checked(items, lead) + step
        if self._resumed and not checked[0].is_cpu and checked[0].device != storage.device:
            storage = storage.moved(checked[0].device)
        state, calls = self._state, self._calls
        if storage is not self._storage or calls is None:
            state = lasting_copy(storage.device, state)
            calls = BufferCalls(storage, state, frames)
        if not (lead or is_compiling()):
            calls.remember_route(items + numbers, checked)
        with reading(items + numbers, checked):
            tensors = upload_all(checked, storage.device, inputs.A_VALUE)
            values, step = tensors[: len(items)], tensors[len(items) :]
            try:
                if self._storage is None and frames > 1 and _cannot_raise(storage.device):
                    calls.check_stacks(values, step, bool(lead))
                (calls.extend if lead else calls.add)(values, step)
            except NotAStackError as error:
                raise error.named(storage.names) from None
            if self._storage is None and lead and frames and storage.device.type != "meta":
                for each in zip(storage.groups[0].names(), values, values[storage.observations :]):
                    inputs.warn_if_unchained(*each, step)
        if storage is not self._storage:  # only now, so that a refused step decides nothing
            commit(self._becoming(storage, state, calls, False))
        elif self._resumed:
            self._resumed = False
