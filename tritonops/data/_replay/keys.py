"""The calls of a `ReplayBuffer` that give or take keys: sampling, reading and updating."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from tritonops._core.checks import bounded, check_storage, whole_number
from tritonops._ops.replay.on_cpu import check_priorities
from tritonops._ops.replay.state import ADDED, EMPTY, OLDEST, Ledger, Request
from tritonops._runtime.backend import on_host
from tritonops._runtime.executor import MISS
from tritonops._runtime.internals.trees import pytree
from tritonops._runtime.upload import upload, upload_all
from tritonops._tensors.foreign import reading
from tritonops.data._fields import flatten
from tritonops.data._replay import inputs
from tritonops.data._replay.calls import BufferCalls
from tritonops.data._replay.packing import Runs
from tritonops.data._replay.storage import Options, Storage
from tritonops.data._replay_batches import Transitions, Windows

_MOST_BETA = 4


def _transitions(calls: BufferCalls, sampled: tuple[list[Tensor], list[Tensor]]) -> Transitions:
    fields, (key, reward, discount, weight, terminated, truncated) = sampled
    obs, next_obs, action, extras = (*fields, {}) if calls.flat else calls.nests(fields)
    return Transitions(
        obs, action, reward, next_obs, terminated, truncated, discount, weight, key, extras
    )


def _is_vector(key: Any) -> bool:
    return isinstance(key, Tensor) and key.dtype == torch.int64 and key.dim() == 1


class KeyCalls:
    num_envs: int
    n_step: int
    gamma: float
    _options: Options
    _device: torch.device | None
    _state: Tensor
    _storage: Storage | None
    _calls: BufferCalls | None
    _lock: AbstractContextManager[Any]
    _columns: Mapping[str, list[str]] = {}  # never changed in place

    def _exclusive(self) -> AbstractContextManager[Any]:
        """Keeps other threads out of the buffer. Dynamo cannot trace a lock."""
        return nullcontext() if is_dynamo_compiling() else self._lock

    def _begin(self, waits: bool = False) -> None:
        """Raise an earlier call's error. The operators that can record one do this themselves."""
        if self._calls is not None:
            (self._calls.monitor.check if waits else self._calls.monitor.poll)()

    def sample(self, batch_size: int, *, beta: float | Tensor = 0.4) -> Transitions:
        """Draw n-step transitions with replacement, uniformly or by priority.

        Args:
            batch_size: The number of transitions.
            beta: The exponent of the importance weights, from 0 to 4. Give a tensor to change it
                inside a CUDA graph or a compiled function.

        Returns:
            `Transitions`, on the buffer's device.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> buffer.sample(3).reward
            tensor([2., 2., 2.])
        """
        return _transitions(*self._draw(batch_size, self.n_step, beta))

    def sample_windows(
        self,
        batch_size: int,
        length: int,
        *,
        beta: float | Tensor = 0.4,
        across_episodes: bool = False,
        next_obs: bool = True,
        whole: bool = False,
    ) -> Windows:
        """Draw runs of consecutive single steps.

        By default a window starts where `sample` would, and is zero past its episode's end or the
        newest step. With `whole` or `across_episodes`, only full windows are drawn: uniformly, or
        by their first step's priority. It is then an error if the buffer has no such window, or
        `length` exceeds `capacity // num_envs`.

        Args:
            batch_size: The number of windows.
            length: The number of steps in each.
            beta: As in `sample`.
            across_episodes: Let windows continue past the ends of episodes. With priorities, each
                call copies about half a byte per step of the capacity.
            next_obs: False gives None for that field, and saves reading it.
            whole: Draw only windows that lie within one episode. Each call scans all steps, and on
                a GPU takes 8 bytes per step. Priorities are rounded to units of 2^-48 of their sum
                or finer, and to at least one unit.

        Returns:
            `Windows`, whose fields have the leading dims `(batch_size, length)`.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> buffer.sample_windows(1, 3).reward
            tensor([[2., 0., 0.]])
        """
        length = whole_number("length", length, 1)
        if across_episodes and whole:
            raise ValueError("whole=True keeps a window in one episode; drop it or across_episodes")
        if (across_episodes or whole) and length > self._options.steps:
            raise ValueError(
                f"length is {length}, but an environment holds at most {self._options.steps} "
                "steps; lower it or raise capacity"
            )
        across, next_obs = bool(across_episodes) and length > 1, bool(next_obs)
        whole = bool(whole) and length > 1
        calls, (fields, drawn) = self._draw(
            batch_size, length, beta, windows=True, across=across, next_obs=next_obs, whole=whole
        )
        key, reward, discount, weight, terminated, truncated, valid = drawn
        fields = [torch.unflatten(field, 0, key.shape) for field in fields]
        obs, after, action, extras = calls.nests(fields, next_obs)
        numbers = (terminated, truncated, discount, weight, key)
        return Windows(obs, action, reward, after, *numbers, extras, valid)

    def update_priorities(self, key: Any, priorities: Any) -> None:
        """Set the priorities of steps. Of duplicate keys the last wins, and stale ones are ignored.

        A new step gets the highest priority so far, which starts at 1. The time grows with the
        logarithm of the capacity, and the sums do not drift.

        Args:
            key: The `key` of a batch.
            priorities: A non-negative number for each key, such as the absolute TD error. One under
                1e-8 counts as 1e-8.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8, priority_alpha=0.6)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> buffer.update_priorities(buffer.sample(2).key, [0.5, 3.0])
        """
        alpha = self._options.priority_alpha
        if alpha is None:
            raise ValueError("this buffer has no priorities; make it with priority_alpha")
        with self._exclusive():
            storage, calls = self._storage, self._calls
            if storage and calls and type(priorities) is Tensor:
                values = priorities.detach() if priorities.requires_grad else priorities
                done = calls.update.attempt(storage.ledger, self._state, key, values, alpha)
                if done is not MISS:
                    return
            keys = inputs.vector(inputs.keys_of(key), "key")
            values = inputs.vector(priorities, "priorities")
            if keys.shape[0] != values.shape[0]:
                raise ValueError(f"priorities has {len(values)} values for {len(keys)} keys")
            if not (storage and calls):
                return
            if not self._state.is_cpu and not is_compiling() and on_host(values.device):
                check_storage("priorities", values)
                check_priorities(values)
            with reading([key, priorities], [keys, values]):
                uploaded = upload_all([keys, values], storage.device, "key or priorities")
                calls.update.call(storage.ledger, self._state, *uploaded, alpha)

    def keys(self) -> Tensor:
        """The keys of all steps held, by environment and oldest first. Synchronises with the GPU.

        A key names one step, and is never reused unless an earlier state is loaded. It is stale
        once that step is gone. 0, and any key that the buffer never gave, are stale too.

        Returns:
            An int64 vector on the buffer's device.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.extend([0.0, 1.0], [5, 6], [0.0, 0.0], [1.0, 2.0], [0, 0], [0, 0])
            >>> buffer.read(buffer.keys()).action
            tensor([5, 6])
        """
        with self._exclusive():
            self._begin(waits=True)
            if self._storage is None:
                return torch.empty(0, dtype=torch.int64, device=self._device or "cpu")
            cursors = Ledger(*self._storage.ledger).cursors
            env, step = Runs(cursors[OLDEST], cursors[ADDED]).listed()
            return step * self.num_envs + env + 1

    def read(self, key: Any, *, n_step: int | None = None) -> Transitions:
        """The transitions that start at these keys, converted but not augmented, with weight 1.

        Args:
            key: Keys of any shape, which becomes the leading shape of every field. A stale key
                gives zeros, also in `key` and `weight`.
            n_step: Overrides the buffer's, from 1 to `capacity // num_envs`.

        Returns:
            `Transitions`, on the buffer's device.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> buffer.read([1, 99]).reward
            tensor([2., 0.])
        """
        with self._exclusive():
            storage, calls, (steps, _, frames, _) = self._storage, self._calls, self._options
            reach = self.n_step if n_step is None else whole_number("n_step", n_step, 1, steps)
            if storage is None or calls is None:
                raise ValueError("cannot read from a buffer that has had no step; add one first")
            if _is_vector(key):
                keys = upload(key, storage.device, "key")
                settings = calls.gamma_and_n_step if n_step is None else calls.gamma
                request = Request(
                    frames, key.shape[0], reach, False, self.gamma, None, 0.0, False, keys, settings
                )
                return _transitions(calls, calls.sample(request, True))
            keys = inputs.keys_of(key)
            with reading([key], [keys]):
                batch = self.read(keys.reshape(-1), n_step=n_step)
            return pytree.tree_map(lambda x: x.view(keys.shape + x.shape[1:]), batch)

    def future_keys(self, key: Any, horizon: int) -> Tensor:
        """For each key, draw uniformly from its step and the later steps held of its episode.

        Args:
            key: Keys of any shape.
            horizon: The most steps to draw from, counting the key's own.

        Returns:
            Keys of the same shape on the buffer's device, with 0 for a stale one.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.extend([0.0, 1.0], [5, 6], [0.0, 0.0], [1.0, 2.0], [1, 0], [0, 0])
            >>> buffer.future_keys([1, 2, 99], 50)
            tensor([1, 2, 0])
        """
        with self._exclusive():
            self._begin()
            storage, calls = self._storage, self._calls
            horizon = min(whole_number("horizon", horizon, 1), self._options.steps)
            if _is_vector(key) and storage and calls:
                keys = upload(key, storage.device, "key")
                return calls.future_keys.call(storage.ledger, self._state, keys, horizon)
            keys = inputs.keys_of(key)
            if storage is None:
                return torch.zeros_like(keys, device=self._device)
            with reading([key], [keys]):
                return self.future_keys(keys.reshape(-1), horizon).view(keys.shape)

    def update(self, key: Any, *, reward: Any = None, extras: dict[Any, Any] | None = None) -> None:
        """Overwrite rewards or extras. Of duplicate keys the last wins, and stale ones are ignored.

        It takes 4 bytes of scratch memory per step of the capacity.

        Args:
            key: Keys of any shape.
            reward: A number for each key: the step's own reward, not an n-step sum.
            extras: Some of the buffer's extras, with the leading dims of `key`.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> buffer.update(buffer.keys(), reward=[7.0])
            >>> buffer.sample(1).reward
            tensor([7.])
        """
        with self._exclusive():
            self._begin()
            storage, calls, keys = self._storage, self._calls, inputs.keys_of(key)
            if extras is not None and not isinstance(extras, Mapping):
                raise TypeError(f"extras is a {type(extras).__name__}; give a dict of fields")
            if reward is None and not extras:
                raise ValueError("there is nothing to update; give reward or extras")
            if storage is None or calls is None:
                return
            ledger = Ledger(*storage.ledger)
            if extras and self._columns and not is_compiling():
                extras = inputs.by_column(extras, "extras", dict(self._columns))
            given = flatten(extras, "extras") if extras else None
            stores, values = storage.extras_for(given, tuple(keys.shape)) if given else ([], [])
            if reward is not None:
                stores.append(ledger.rewards)
                values.append(inputs.per_key(reward, "reward", keys))
            tensors = [keys if keys.dim() == 1 else keys.flatten(), *values]
            with reading([key, *(given.values if given else ()), reward], tensors):
                keys, *values = upload_all(tensors, storage.device, "key, reward or extras")
                calls.overwrite.call(ledger.cursors, stores, keys, values)

    def _draw(
        self,
        count: int,
        reach: int,
        beta: Any,
        *,
        windows: bool = False,
        across: bool = False,
        next_obs: bool = True,
        whole: bool = False,
    ) -> tuple[BufferCalls, Any]:
        with nullcontext() if is_dynamo_compiling() else self._lock:  # as `_exclusive`, less a call
            storage, calls, tensor = self._storage, self._calls, None
            if type(count) is not int or not 0 < count <= 2**30:
                count = whole_number("batch_size", count, 1, 2**30)
            if storage is None or calls is None:
                raise ValueError(EMPTY)
            if type(beta) is not float or not 0 <= beta <= _MOST_BETA:
                if isinstance(beta, Tensor):
                    tensor, beta = inputs.beta_on(storage.device, beta), 0
                beta = bounded("beta", beta, _MOST_BETA)
            frames = self._options.frames
            settings = calls.gamma if windows else calls.gamma_and_n_step
            request = Request(
                frames, count, reach, windows, self.gamma, tensor, beta, across, None, settings
            )
            return calls, calls.sample(request, next_obs, whole)
