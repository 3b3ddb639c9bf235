"""What sampling a replay buffer gives. Saved batches name this module, so it stays where it is."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._runtime.internals.trees import pytree
from tritonops._runtime.upload import upload_all


def _moved(batch: Any, device: torch.device | str | int) -> Any:
    leaves, structure = pytree.tree_flatten(batch)
    tensors = [x for x in leaves if x is not None]
    moved = iter(upload_all(tensors, torch.device(device), "the batch", inf))
    return structure.unflatten([None if x is None else next(moved) for x in leaves])


class Transitions(NamedTuple):
    """A batch of n-step transitions. The TD target is `reward + discount * value(next_obs)`.

    Each spans m steps: `n_step`, or fewer at an episode's end or at the newest step.

    Attributes:
        obs: The observation of the first step.
        action: The action of the first step.
        reward: The discounted sum of the m rewards, in float32.
        next_obs: The observation after the last step. After truncation it is the true final one.
        terminated: The flag of the last step.
        truncated: The flag of the last step.
        discount: `gamma ** m`, or 0 after termination.
        weight: `(N * P(i)) ** -beta` over its maximum in the batch, or 1 without priorities.
        key: The int64 key of the first step.
        extras: The extras of the first step.

    Examples:
        >>> buffer = tritonops.data.ReplayBuffer(8, gamma=0.5)
        >>> buffer.add([[0.0]], [1], 1.0, [[1.0]], False, False)
        >>> buffer.sample(2).discount
        tensor([0.5000, 0.5000])
    """

    obs: Any
    action: Any
    reward: Tensor
    next_obs: Any
    terminated: Tensor
    truncated: Tensor
    discount: Tensor
    weight: Tensor
    key: Tensor
    extras: Any

    def to(self, device: torch.device | str | int) -> "Transitions":
        """Move the batch. From host to GPU it is one asynchronous transfer, via pinned memory.

        Args:
            device: The target device.

        Returns:
            The same fields on that device.

        Examples:
            >>> buffer = tritonops.data.ReplayBuffer(8)
            >>> buffer.add([[0.0]], [1], 1.0, [[1.0]], False, False)
            >>> buffer.sample(2).to("meta").obs.device
            device(type='meta')
        """
        return _moved(self, device)


class Windows(NamedTuple):
    """A batch of windows: the fields of `Transitions` for `(batch, length)` single steps.

    `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `discount`, `key` and `extras`
    are those of each step, and are zero where `valid` is false.

    Attributes:
        weight: The importance weight of the window's first step.
        valid: False past the episode's end or the newest step.

    Examples:
        >>> buffer = tritonops.data.ReplayBuffer(8)
        >>> buffer.add([[0.0]], [1], 1.0, [[1.0]], False, False)
        >>> buffer.sample_windows(1, 2).valid
        tensor([[ True, False]])
    """

    obs: Any
    action: Any
    reward: Tensor
    next_obs: Any
    terminated: Tensor
    truncated: Tensor
    discount: Tensor
    weight: Tensor
    key: Tensor
    extras: Any
    valid: Tensor

    @property
    def first(self) -> Tensor:
        """True at column 0 and after each episode's end: where a recurrent state starts anew."""
        ended = self.terminated | self.truncated
        return torch.cat([torch.ones_like(ended[:, :1]), ended[:, :-1]], 1)

    def to(self, device: torch.device | str | int) -> "Windows":
        """As `Transitions.to`.

        Returns:
            The same fields on `device`.
        """
        return _moved(self, device)
