"""The operators that change a replay buffer: adding steps, ending episodes, setting priorities.

A vector with a number for each environment or key may have further dims of size 1.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from tritonops._core.layout import Layout, is_contiguous
from tritonops._ops.copy.plan import plan_moves
from tritonops._ops.copy.strided import castable, plan_clone
from tritonops._ops.copy.tiles import Move, Rows
from tritonops._ops.replay import reference
from tritonops._ops.replay.add.plan import SharedField, plan_append, plan_end, plan_update
from tritonops._ops.replay.extend import on_cpu as extend_on_cpu
from tritonops._ops.replay.extend.plan import plan_extend
from tritonops._ops.replay.extend.reference import check_stacks, extend_part, in_parts
from tritonops._ops.replay.fields import OBS, Stack, decode_stacks, store_slots
from tritonops._ops.replay.on_cpu import HostBuffer, check_priorities, kept_views
from tritonops._ops.replay.state import ADDED, OLDEST, AddArguments
from tritonops._ops.sampling.sum_tree import Writes
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.library import Operator
from tritonops._runtime.monitor import monitored

Layouts = list[Layout]
Tensors = list[Tensor]


def _check_step(stacks_check: Callable[[AddArguments], None], args: AddArguments) -> None:
    reference.check_flags(args.step)
    stacks_check(args)


def _rows(value: Layout, dims: int) -> Layout | None:
    """A view with the leading `dims` as one, if there is one."""
    if dims == 1:
        return value
    (length, envs, *shape), (outer, inner, *strides) = value.shape, value.strides
    if envs == 1:
        return value.select(1, 0)
    if outer != envs * inner and length > 1 and value.numel:
        return None
    return value._replace(shape=(length * envs, *shape), strides=(inner, *strides))


def _readable(
    call: Call, args: AddArguments, stacks: list[Stack], dims: int
) -> tuple[Layouts, list[SharedField]]:
    """The values as rows that the kernels can move, and the shared ones that they compare.

    Each has so many leading `dims`: 1 for one step, and 2 for many.
    """
    stores, values, count = args.stores, list(args.values), len(stacks)
    compares_next = [dims > 1 or stack.frames > 1 for stack in stacks]
    for i, (number, role) in enumerate(store_slots(len(stores), count, args.observations)):
        value, dtype = values[i], stores[number].dtype
        rows = _rows(value, dims)
        usable = rows is not None
        if rows and number < count and (role == OBS or compares_next[number]):
            usable = value.dtype == dtype and is_contiguous(rows.narrow(0, 0, 1))
        if not usable:
            value = plan_clone(call, value, dtype)
        values[i] = _rows(castable(call, value, dtype), dims) or value
    return values, [
        SharedField(values[i], values[i + count * compares_next[i]], stores[i], frames)
        for i, (frames, _) in enumerate(stacks)
    ]


def _plan_adding(dims: int, call: Call, _: None, args: AddArguments) -> None:
    stores, stacks = args.stores, decode_stacks(args.stacks, args.frames, args.observations)
    values, shared = _readable(call, args, stacks, dims)
    targets = (plan_append if dims == 1 else plan_extend)(call, args, shared)
    count, moves = len(stacks), list[Move]()
    # For a shared field, both of the first two name where its `obs` starts.
    whole, newest, rows = (Rows("skip", index) for index in targets)
    for stack, store, obs, next_obs in zip(stacks, stores, values, values[count:]):
        later = store.narrow(0, stack.frames, store.shape[0] - stack.frames)
        moves += Move(stack.rows(store), obs, whole), Move(later, stack.newest(next_obs), newest)
    moves += [Move(store, x, rows) for store, x in zip(stores[count:], values[2 * count :])]
    plan_moves(call, moves)


def _add_on_cpu(call: Call, _: None, args: AddArguments) -> TorchStep:
    ring, stores, values, step, frames, observations, stacks = args
    buffer = kept_views(call, HostBuffer, ring, stores, frames, observations, stacks)
    return call.torch(HostBuffer.add_tensors, buffer, values, step)


def _state_in(given: tuple[AddArguments]) -> Tensor | None:
    return given[0].ledger_and_state()[1]


ADD = Operator(
    "_replay_add_(Tensor(a!)[] ring, Tensor(b!)[] stores, Tensor[] values, Tensor[] step, "
    'int frames, int observations, str stacks="") -> ()',
    result=lambda _: None,
    reference=monitored(reference.add, _state_in),
    plan=partial(_plan_adding, 1),
    on_cpu=_add_on_cpu,
    check_values=partial(_check_step, reference.check_stacks),
    arguments=AddArguments,
)

# Its values and `step` have the leading dims (time, envs), and at least one time.
EXTEND = Operator(
    "_replay_extend_(Tensor(a!)[] ring, Tensor(b!)[] stores, Tensor[] values, Tensor[] step, "
    "int frames, int observations, str stacks) -> ()",
    result=lambda _: None,
    reference=monitored(partial(in_parts, extend_part), _state_in),
    plan=partial(_plan_adding, 2),
    on_cpu=lambda call, _, args: call.torch(extend_on_cpu.extend, args),
    check_values=partial(_check_step, check_stacks),
    arguments=AddArguments,
)

END_EPISODES = Operator(
    "_replay_end_(Tensor(a!)[] ring, Tensor? mask) -> ()",
    result=lambda *_: None,
    reference=reference.end_episodes,
    plan=plan_end,
)

UPDATE = Operator(
    "_replay_update_(Tensor(a!)[] ring, Tensor(b!) state, Tensor keys, Tensor priorities, "
    "float alpha) -> ()",
    result=lambda *_: None,
    reference=monitored(reference.update, itemgetter(1)),
    plan=plan_update,
    on_cpu=lambda call, _, ring, state, keys, priorities, alpha: call.torch(
        HostBuffer.update, kept_views(call, HostBuffer, ring), keys, priorities, alpha
    ),
    check_values=lambda ring, state, keys, priorities, alpha: check_priorities(priorities),
)


def forget(tensors: Tensors, keys_too: bool = False) -> Writes:
    """The writes that drop all steps. By default their numbers go on, so no key is given twice."""
    cursors, _, flags, _, tree = tensors
    cleared = torch.zeros_like(cursors)
    if not keys_too:
        cleared[ADDED] = cleared[OLDEST] = cursors[ADDED]
    writes = [(Tensor.zero_, flags), (Tensor.zero_, tree), (Tensor.fill_, tree[-1:], 1)]
    return [*writes, (Tensor.copy_, cursors, cleared)]
