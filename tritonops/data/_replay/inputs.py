"""Reading the numbers and options that a replay buffer is given."""

from collections.abc import Mapping, Sequence
from numbers import Number
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._core.columns import column_names, is_series
from tritonops._core.dtypes import ELEMENTS
from tritonops._core.host import in_order
from tritonops._ops.replay.state import TOTAL, TRUNCATED, Ledger
from tritonops._runtime.internals.trees import pytree
from tritonops._runtime.upload import upload
from tritonops._tensors.foreign import readable
from tritonops.data._fields import flatten, flatten_with_paths, stack_rows

STEP_NAMES = ("reward", "terminated", "truncated", "keep")
A_VALUE = "a value of the step"
_LEAST_PROBED = 8  # steps, of which most may be truncated by chance

Lead = tuple[int, ...]  # the leading dims of many steps: (time, envs), or (time,) for one env
Columns = dict[str, list[str]]  # for each field that has come as a table, its first one's names


def frames_of(frame_stack: Any) -> tuple[int, Any]:
    """The most frames in a field, and the nest of ints if it is not one number for all."""
    if not isinstance(frame_stack, (Mapping, tuple, list)):
        return whole_number("frame_stack", frame_stack, 1), None
    pairs, structure = flatten_with_paths(frame_stack, "frame_stack")
    counts = [
        None if count is None else whole_number(f"frame_stack{pytree.keystr(path)}", count, 1)
        for path, count in pairs
    ]
    return max(filter(None, counts), default=1), structure.unflatten(counts)


def by_column(value: Any, name: str, columns: Columns, is_row: bool = False) -> Any:
    """A nest whose tables have the order in `columns`, to which it adds the fields that are new."""
    if isinstance(value, (Tensor, np.ndarray, Number, type(None))):
        return value
    if isinstance(value, Mapping):
        new = {key: by_column(x, f"{name}[{key!r}]", columns, is_row) for key, x in value.items()}
        return value if all(map(is_, new.values(), value.values())) else new
    if type(value) is tuple:
        return tuple(by_column(x, f"{name}[{i}]", columns, is_row) for i, x in enumerate(value))
    if type(value) is list and value and not isinstance(value[0], Number):
        return [by_column(row, name, columns, True) for row in value]
    if (is_series(value) and not is_row) or not (names := column_names(value)):
        return value
    names, of_obs = list(map(str, names)), columns.get(name.removeprefix("next_"), [])
    model = columns.setdefault(name, of_obs if set(of_obs) == set(names) else names)
    return in_order(value, names, model, name, "an earlier one")


def _real(value: Any, name: str) -> Tensor:
    tensor = readable(value, name)
    if tensor.dtype not in ELEMENTS or tensor.is_complex():
        raise TypeError(f"{name} is {tensor.dtype}; give real numbers")
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.float() if ELEMENTS[tensor.dtype].family == "fp8" else tensor


def vector(value: Any, name: str) -> Tensor:
    """Real numbers as a tensor that the kernels can read, with all of them along its first dim."""
    tensor = _real(value, name)
    return tensor if tensor.dim() and tensor.shape[0] == tensor.numel() else tensor.reshape(-1)


def keys_of(key: Any) -> Tensor:
    if hasattr(key, "key"):
        raise TypeError(f"key is a {type(key).__name__}; give its field `key`")
    keys = readable(key, "key")
    if keys.dtype == torch.int64:
        return keys
    if keys.numel():
        raise TypeError(f"key is {keys.dtype}; give the int64 keys of a batch")
    return keys.long()


def per_key(value: Any, name: str, keys: Tensor) -> Tensor:
    """A flat vector, from one or from the shape of `keys`. Dims of size 1 do not matter."""
    tensor = _real(value, name)
    shape, wanted = ([n for n in x.shape if n != 1] for x in (tensor, keys))
    if tensor.numel() != keys.numel() or (len(shape) > 1 and shape != wanted):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but key has {tuple(keys.shape)}; give a "
            "number for each key"
        )
    return tensor if tensor.dim() == 1 else tensor.flatten()


def per_env(value: Any, name: str, envs: int) -> Tensor:
    tensor = vector(value, name)
    if tensor.shape[0] != envs:
        raise ValueError(f"{name} has {len(tensor)} values for {envs} environments")
    return tensor


def per_step(values: Sequence[Any], envs: int, many: bool) -> tuple[Lead, list[Tensor]]:
    """The reward's leading dims if there are `many` steps, and it and the flags as tensors.

    Those of many steps have the dims (time, envs).
    """
    if not many:
        return (), [per_env(value, name, envs) for value, name in zip(values, STEP_NAMES)]
    tensors = [
        _real(stack_rows(value, name, len(value) or 1) if type(value) is list else value, name)
        for value, name in zip(values, STEP_NAMES)
    ]
    shape = tensors[0].shape
    if not shape:
        raise ValueError(f"reward is one number; give the shape (steps, {envs}), or use add")
    for tensor, name in zip(tensors, STEP_NAMES):
        lead = (*tensor.shape, 1, 1)[:2] if tensor.dim() else ()
        if lead != (shape[0], envs) or tensor.numel() != shape[0] * envs:
            steps = "steps" if name == "reward" else shape[0]
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; give a number for each step and "
                f"environment, in the shape ({steps}, {envs}) for num_envs={envs}"
            )
    return tuple(shape[:2]), [x if x.dim() == 2 else x.reshape(shape[0], envs) for x in tensors]


def without_envs(lead: Lead) -> str:
    """Advice for a field that lacks these leading dims."""
    advice = ". If the fields have no dim for the one environment, give reward the shape (steps,)"
    return advice if lead[1:] == (1,) else ""


def like_one_step(nest: Any, name: str, lead: Lead, envs: int) -> Any:
    """For the fields of many steps, fields with the shapes, dtypes and devices of one."""
    fields, tensors = flatten(nest, name), []
    for each, value in zip(fields.names, fields.values):
        tensor = readable(value, each)
        if tensor.shape[: len(lead)] != lead:
            raise ValueError(
                f"{each} has shape {tuple(tensor.shape)}; it must start with {lead}, as reward does"
                + without_envs(lead)
            )
        tensors.append(tensor.new_empty(envs, *tensor.shape[len(lead) :]))
    return fields.structure.unflatten(tensors)


def check_apart(obs: Sequence[Tensor], next_obs: Sequence[Tensor], step: Sequence[Tensor]) -> None:
    """Raise if all of a step's `obs` is its `next_obs`. One field, such as a goal, may well be."""
    _, terminated, _, *keep = step
    same = all(a.data_ptr() == b.data_ptr() != 0 for a, b in zip(obs, next_obs))
    if same and not terminated.all() and all(map(Tensor.any, keep)):
        raise ValueError(
            "obs and next_obs are the same memory, as when the environment overwrites its "
            "observation; copy obs before the step. If the step changed nothing, copy next_obs"
        )


def check_chained(ledger: Ledger[Tensor], ends: Tensor | int) -> None:
    """Raise if most steps are truncated, beside so many known `ends`. Synchronises with the GPU."""
    held = int(ledger.cursors[TOTAL, -1])
    if held >= _LEAST_PROBED and 2 * int(ledger.flags.eq(TRUNCATED).count_nonzero() - ends) > held:
        raise ValueError(
            "most steps are truncated, as when obs mostly differs from the next_obs of the step "
            "before. Give the steps in order, with time as the first dim and one dtype for obs and "
            "next_obs, and copy an obs that the environment overwrites. If they are meant to be "
            "episodes of one step, leave out share_next_obs and frame_stack"
        )


def beta_on(device: torch.device, beta: Tensor) -> Tensor:
    if beta.numel() != 1:
        raise ValueError(f"beta has {beta.numel()} values; give one")
    plain = beta.dtype in (torch.float32, torch.float64) and not beta.requires_grad
    return upload(beta if plain else vector(beta, "beta"), device, "beta")
