"""Putting a file's contents into live objects, wholly or not at all."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tritonops._checkpoint.modules import is_ours, load_module
from tritonops._checkpoint.optimizers import check_scheduler, load_optimizer
from tritonops._checkpoint.owners import owner_of
from tritonops._checkpoint.reader import StoredTensor
from tritonops._checkpoint.report import Report, same_values
from tritonops._checkpoint.ties import tied_keys
from tritonops._checkpoint.tree import MAX_DEPTH, Trail, has_state, label, read_all, spell
from tritonops._checkpoint.undo import Undo, remember, remember_entry, roll_back
from tritonops._core.memory import is_out_of_memory
from tritonops._runtime.internals import pytree
from tritonops._tensors.checks import check_target

_PLAIN = (
    *(type(None), Number, str, bytes, np.generic, np.ndarray, torch.dtype, torch.device),
    *(Mapping, list, tuple, set, frozenset),
)


class _Step(NamedTuple):
    where: str  # the place to blame
    remember: Callable[[], Undo]
    write: Callable[[], None]


def restore(
    into: Any, state: Any, device: torch.device, strict: bool, confirm: Callable[[list[str]], None]
) -> None:
    """Give `into` the `state`. Tensors that have no home yet go to `device`.

    `confirm` is called last, with the warnings for the user. If it raises, all is undone.
    """
    if not (_is_live(into) or isinstance(into, (Mapping, list, tuple))):
        raise TypeError(
            f"into is a {type(into).__name__}; give a tensor, an object with state_dict() and "
            "load_state_dict(), or dicts, lists and tuples of them"
        )
    if isinstance(into, tuple) and not _holds_live(into, 0):
        raise TypeError("into is a tuple of plain values, which cannot change in place")
    report = Report(strict)
    steps = list(_Planner(device, report).steps(into, state, ()))
    undos: list[tuple[str, Undo]] = []
    where = None
    try:
        for step in steps:
            where = step.where
            undos.append((where, step.remember()))
            step.write()
        where = None
        report.check_ties()
        report.check_casts()
        confirm(report.warnings)
    except BaseException as error:
        roll_back(undos, error)
        innocent = not isinstance(error, Exception) or isinstance(error, (OSError, EOFError))
        if where is None or innocent or is_out_of_memory(error):
            raise
        cause = "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        raise ValueError(f"{where} does not match the file ({cause})") from error


def _is_live(value: Any) -> bool:
    return isinstance(value, Tensor) or has_state(value)


def _holds_live(value: Any, depth: int) -> bool:
    if depth > MAX_DEPTH:
        raise ValueError(f"into contains itself or is nested more than {MAX_DEPTH} deep")
    if _is_live(value):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    nested = isinstance(value, (Mapping, list, tuple))
    return nested and any(_holds_live(item, depth + 1) for item in items)


class _Planner:
    """Finds the writes that restore a target, and checks all that it can without writing."""

    def __init__(self, device: torch.device, report: Report) -> None:
        self._device, self._report = device, report
        self._seen: dict[int, tuple[str, Any, Any]] = {}  # by id: the place, the object, its state

    def steps(self, target: Any, state: Any, trail: Trail) -> Iterator[_Step]:
        where = spell("into", trail)
        if isinstance(target, Tensor):
            _check_alike(where, target, state)
            check_target(where, target)
            if target.is_meta:
                raise ValueError(f"{where} is a meta tensor, which holds no values")
            self._report.note_placed(where, target, state)
            yield _Step(where, partial(remember, target), partial(state.read_into, target))
        elif has_state(target):
            if not hasattr(target, "load_state_dict"):
                kind = type(target).__name__
                raise TypeError(f"{where} is a {kind}, which has no load_state_dict()")
            first, _, earlier = self._seen.setdefault(id(target), (where, target, state))
            if earlier is not state and not _same_state(earlier, state):
                raise ValueError(f"{first} and {where} are one object, but the file has two states")
            load = partial(self._load, target, state, where)
            yield _Step(where, partial(remember, target, state), load)
        elif (owner := owner_of(target)) is not None:
            yield from self.steps(owner, state, trail)
            undo = partial(target.update, dict(target))
            yield _Step(where, lambda: undo, lambda: target.update(owner.state_dict()))
        else:
            yield from self._entries(target, state, trail)

    def _entries(self, target: Any, state: Any, trail: Trail) -> Iterator[_Step]:
        where = spell("into", trail)
        if isinstance(target, Mapping) and isinstance(state, dict):
            tied = tied_keys(target, state)
            self._report.note_keys(
                where,
                [label(k, i) for i, k in enumerate(target) if k not in state and k not in tied],
                [label(k, i) for i, k in enumerate(state) if k not in target],
            )
            keys = [(position, key) for position, key in enumerate(target) if key in state]
        else:
            _check_alike(where, target, state)
            keys = list(enumerate(range(len(target))))
        for position, key in keys:
            below = (*trail, label(key, position))
            if _holds_live(target[key], len(below)):
                yield from self.steps(target[key], state[key], below)
            elif isinstance(target, (MutableMapping, list)):
                self._note_objects(spell("into", below), target[key])
                assign = partial(target.__setitem__, key, read_all(state[key], self._device))
                yield _Step(spell("into", below), partial(remember_entry, target, key), assign)
            else:
                place = spell("into", below)
                raise TypeError(f"{place} cannot be replaced; put it in a list or dict")

    def _note_objects(self, where: str, replaced: Any) -> None:
        """Whoever gives an object that no file can hold expects it to change in place."""
        for leaf in pytree.tree_leaves(replaced):
            if not isinstance(leaf, _PLAIN):
                self._report.warnings.append(
                    f"{where} held a {type(leaf).__name__}, which has no load_state_dict(); the "
                    "saved value took its place, and the object itself is unchanged"
                )
                return

    def _load(self, target: Any, state: Any, where: str) -> None:
        if isinstance(target, Module) and isinstance(state, dict):
            load_module(target, state, where, self._report)
        elif isinstance(target, Optimizer):
            load_optimizer(target, state, where, self._report)
        else:
            if isinstance(target, LRScheduler):
                check_scheduler(target, state, where, self._report)
            target.load_state_dict(read_all(state, self._device))
            if not is_ours(target):  # ours check what they take
                self._report.note_placed(where, target.state_dict(), state)


def _check_alike(where: str, target: Any, state: Any) -> None:
    if _describe(target) != _describe(state):
        raise ValueError(f"{where} is {_describe(target)}; the file has {_describe(state)}")


def _describe(value: Any) -> str:
    if isinstance(value, (Tensor, StoredTensor)):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, (list, tuple)):
        return f"a sequence of {len(value)}"
    return f"a {type(value).__name__}"


def _same_state(first: Any, second: Any) -> bool:
    (ours, structure), (theirs, other) = pytree.tree_flatten(first), pytree.tree_flatten(second)
    return structure == other and all(map(_same_leaf, ours, theirs))


def _same_leaf(a: Any, b: Any) -> bool:
    if _describe(a) != _describe(b):
        return False
    if isinstance(a, StoredTensor):
        return same_values(a.read(), b.read())
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b, equal_nan=True)
    return bool(a == b or (a != a and b != b))
