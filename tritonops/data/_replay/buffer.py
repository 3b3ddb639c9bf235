"""`ReplayBuffer`: experience that is stored, sampled and trained on without leaving the device."""

from collections.abc import Mapping
from contextlib import nullcontext
from threading import RLock
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from tritonops._core.checks import bounded, whole_number
from tritonops._core.converted import suited
from tritonops._ops.replay.state import TOTAL, Ledger, NotAStackError
from tritonops._ops.replay.writing import forget
from tritonops._ops.sampling.random import resolve_seed
from tritonops._runtime.atomic import commit
from tritonops._runtime.backend import on_host
from tritonops._runtime.upload import upload, upload_all
from tritonops._tensors.foreign import readable, reading
from tritonops._tensors.static import static_copy
from tritonops.data._fields import copied_nest, flatten, option_per_field, stack_rows
from tritonops.data._replay import inputs
from tritonops.data._replay.inputs import STEP_NAMES, Lead
from tritonops.data._replay.saving import StateCalls
from tritonops.data._replay.storage import Options, Storage

_ONLY_AT_FIRST = ("share_next_obs", "frame_stack", "priority_alpha", "convert", "augment", "seed")
_NESTS = ("obs", "next_obs", "action", "extras")


class ReplayBuffer(StateCalls):
    """Stores the latest steps of each environment on one device, and samples them there.

    The first step fixes all shapes and dtypes, and allocates all memory. After it no call waits for
    the GPU's queued work unless it says so. A call that fails or is interrupted changes nothing.
    `len(buffer)` is the number of steps held, and synchronises. Only `n_step` and `gamma` can be
    set later.

    Args:
        capacity: The most steps held, up to 2^31 - 1. Each environment keeps
            `capacity // num_envs`, which must be at least `n_step` and `frame_stack`.
        num_envs: The number of environments: the leading dim of everything given to `add`.
        device: Where the steps are kept. By default where the first `obs` is; a loaded buffer
            starts where its state is, and moves if the next `obs` is on another accelerator.
        n_step: The most steps that a sampled transition spans.
        gamma: The discount over those steps.
        share_next_obs: Store each observation once.
        frame_stack: The number of frames in each field of `obs`, which are then stored once. They
            lie along the first axis, oldest first, and slide by one per step; 3 colour frames may
            be `(9, 84, 84)`. A dict such as `{"pixels": 3}` or a tuple names the fields that are
            stacks; the others are stored once per step.
        priority_alpha: From 0 to 4. Turns on proportional prioritised replay.
        convert: A `Convert`, or several in the structure of `obs`, for sampled observations. The
            frames of a stack are its channels. A table row as `mean` must have the columns' order.
        augment: An `Augment`, or several in the structure of `obs`. `obs` and `next_obs` get
            separate draws, and the steps of a window share one. It does not change which steps are
            drawn.
        seed: Fixes the draws. Uniform ones are the same on every backend and device, and
            prioritised ones agree in distribution. None takes one from torch's default generator.

    Examples:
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
        self._lock, self._resumed = RLock(), False

    def __setattr__(self, name: str, value: Any) -> None:
        made = "_resumed" in vars(self)
        if made and name in ("gamma", "n_step"):
            new: dict[str, Any] = {"gamma": self.gamma, "n_step": self.n_step, name: value}
            gamma = bounded("gamma", new["gamma"], 1)
            n_step = whole_number("n_step", new["n_step"], 1, self._options.steps)
            with self._exclusive():
                self._begin()
                if self._calls:
                    self._calls.configure(gamma, n_step)
                return super().__setattr__(name, gamma if name == "gamma" else n_step)
        resized = made and name in ("capacity", "num_envs") and value != vars(self)[name]
        # A subclass may keep its arguments under their names.
        if resized or (name in _ONLY_AT_FIRST and type(self) is ReplayBuffer):
            raise AttributeError(f"{name} is fixed when a ReplayBuffer is made; make a new one")
        return super().__setattr__(name, value)

    @property
    def nbytes(self) -> int:
        """The memory that the buffer holds, all of it from the first `add` on."""
        return sum(tensor.nbytes for tensor in self._storage.tensors) if self._storage else 0

    def __len__(self) -> int:
        """The number of steps held. Synchronises with the GPU."""
        with self._exclusive():
            self._begin(waits=True)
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
        """Store one step of each environment. All values have the leading dim `num_envs`.

        Values are cast to the stored dtype if that is floating, or an integer type that holds all
        values of theirs. Host arrays go to a GPU together, in transfers of up to 4 MiB; a larger
        array waits for its own. They can be reused on return.

        Args:
            obs: A tensor or array, or a dict or tuple of them. A list of `num_envs` similar arrays
                is stacked. A table's columns are matched by name to those of the field's first
                table.
            action: Given like `obs`.
            reward: One number for each environment, stored as float32.
            next_obs: The observation that the step led to, before any reset. Given like `obs`; a
                table may have its own column names.
            terminated: One flag for each environment, in any real dtype; nonzero is true. A
                probability is refused.
            truncated: Given like `terminated`.
            keep: False for the environments to skip.
            extras: A dict of further fields.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8, num_envs=2)
            >>> obs = np.zeros((2, 3))
            >>> buffer.add(obs, [0, 1], [0.5, 1], obs + 1, [0, 0], [0, 0], keep=[True, False])
            >>> len(buffer)
            1
        """
        step = [reward, terminated, truncated]
        if keep is not None:
            step.append(keep)
        traced = is_dynamo_compiling()
        with nullcontext() if traced else self._lock:  # as `_exclusive`, less a call
            calls, nests = self._calls, [obs, next_obs, action]
            try:
                if not traced and calls and calls.add_again(nests, extras, step):
                    return
            except NotAStackError as error:
                assert self._storage
                raise error.named(self._storage.names) from None
            self._check_and_add([obs, next_obs, action, extras], step, False)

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

        `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `keep` and `extras` are as
        in `add`, with the leading dims `(T, num_envs)`. With one environment, a `reward` of shape
        `(T,)` means that all fields omit the second dim. A list of T similar arrays is stacked.

        Arrays go to a GPU whole, and views are made dense on the way, so give a large recording in
        parts of about a gigabyte. Episodes continue from one call to the next.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(100, share_next_obs=True)
            >>> states, zeros = torch.randn(51, 4), torch.zeros(50)
            >>> buffer.extend(states[:-1], zeros, zeros, states[1:], zeros, zeros)
            >>> len(buffer)
            50
        """
        step = [reward, terminated, truncated] + ([] if keep is None else [keep])
        with self._exclusive():
            self._check_and_add([obs, next_obs, action, extras], step, True)

    def end_episodes(self, mask: Any = None) -> None:
        """Mark the newest steps as truncated. Call it before resetting an environment yourself.

        Args:
            mask: True for each environment whose episode ends. By default all end.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 1.0, [[1.0]], False, False)
            >>> buffer.end_episodes()
            >>> buffer.sample(1).truncated
            tensor([True])
        """
        flags = [] if mask is None else [inputs.per_env(mask, "mask", self.num_envs)]
        with self._exclusive():
            self._begin()
            if self._storage and self._calls:
                with reading([mask], flags):
                    uploaded = upload(flags[0], self._storage.device, "mask") if flags else None
                    self._calls.end_episodes.call(self._storage.ledger, uploaded)

    def clear(self) -> None:
        """Forget all steps and the highest priority. Memory, graphs and compiled code stay valid.

        Earlier keys become stale. The random state is kept.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 2.0, [[1.0]], False, False)
            >>> buffer.clear()
            >>> len(buffer)
            0
        """
        with self._exclusive():
            self._begin()
            if self._storage:
                commit(forget(self._storage.ledger))

    def check(self) -> None:
        """Synchronise with the GPU, and raise `ValueError` for a bad value not yet reported.

        With shared observations it also raises if most steps held are truncated.

        Examples:
            >>> tritonops.data.ReplayBuffer(8).check()
        """
        with self._lock:
            self._begin(waits=True)
            if self._storage and self._options.frames:
                inputs.check_chained(Ledger(*self._storage.ledger), self.num_envs)

    def _new_storage(self, nests: list[Any], lead: Lead, columns: Any) -> Storage:
        obs, _, action, extras = nests
        named, count = {"obs": obs, "action": action}, (lead and lead[0]) or self.num_envs
        named |= {"extras": extras} if extras else {}
        named = {name: stack_rows(nest, name, count) for name, nest in named.items()}
        if lead:
            named = {k: inputs.like_one_step(x, k, lead, self.num_envs) for k, x in named.items()}
        first = flatten(named["obs"], "obs")
        for name, convert in zip(first.names, option_per_field(self._convert, first)):
            if convert and suited(convert, None, name, columns.get(name)) is not convert:
                raise ValueError(
                    f"give the Convert's mean and std in {name}'s order, {columns[name]}"
                )
        device = self._device or readable(first.values[0], first.names[0]).device
        return self._storage_for(device, named["obs"], named["action"], named.get("extras"))

    def _check_and_add(self, nests: list[Any], numbers: list[Any], many: bool) -> None:
        """`numbers` are the reward and the flags, of one step or of `many`."""
        columns = dict(self._columns)
        if not is_compiling():
            nests = [inputs.by_column(*each, columns) for each in zip(nests, _NESTS)]
            if many:  # a table of numbers then has a column for each environment
                numbers = [inputs.by_column(*each, columns) for each in zip(numbers, STEP_NAMES)]
        lead, step = inputs.per_step(numbers, self.num_envs, many)
        _, next_obs, _, extras = nests
        if next_obs is None:
            raise TypeError("next_obs is None; give it, and share_next_obs=True to store it once")
        if extras is not None and not isinstance(extras, Mapping):
            raise TypeError(f"extras is a {type(extras).__name__}; give a dict of fields")
        storage = self._storage or self._new_storage(nests, lead, columns)
        frames = self._options.frames
        items = storage.take(nests, lead)
        checked = storage.checked(items, lead) + step
        probes = self._storage is None and storage.device.type != "meta"
        count = storage.observations
        if probes and frames and not (many or is_compiling()):
            inputs.check_apart(checked[:count], checked[count : 2 * count], step)
        elsewhere = self._resumed and not checked[0].is_cpu and checked[0].device != storage.device
        if elsewhere and not self._is_captured():
            storage = storage.moved(checked[0].device)
        state, calls = self._state, self._calls
        if storage is not self._storage or calls is None:
            state = static_copy(storage.device, state)
            calls = self._calls_for(storage, state)
        if not (many or is_compiling()):
            calls.remember_route(items + numbers, checked)
        with reading(items + numbers, checked):
            tensors = upload_all(checked, storage.device, inputs.A_VALUE)
            values, step = tensors[: len(items)], tensors[len(items) :]
            try:
                if probes and frames > 1 and not on_host(storage.device):  # it would only record
                    calls.check_stacks(values, step, many)
                calls.add(values, step, many)
            except NotAStackError as error:
                raise error.named(storage.names) from None
            if probes and frames and many:
                _, _, truncated, *keep = (x[-self._options.steps :].bool() for x in step)
                ends = truncated | ~keep[0] if keep else truncated
                inputs.check_chained(Ledger(*storage.ledger), ends.sum())
        if storage is not self._storage:  # only now, so that a refused step decides nothing
            commit(self._becoming(storage, state, calls, False))
        elif self._resumed:
            self._resumed = False
        if len(columns) > len(self._columns):
            self._columns = columns
