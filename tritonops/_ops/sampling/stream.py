"""Drawing the rows of a stream's next batch, at a position that lies on the device.

`rng_state` has a generator for the batch's Augments, whose clock is the position, and then the key
of the rows. Schemas call it `words`, and exported programs store that name. `steps` shows the
position as a count of batches.
"""

from collections.abc import Callable
from operator import setitem
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.layout import Layout, dense
from tritonops._ops.sampling import draws, draws_on_cpu
from tritonops._ops.sampling.draws import check_vectors
from tritonops._ops.sampling.draws_kernel import draw_next_kernel
from tritonops._ops.sampling.mixture import MixedDraws, draw_mixed
from tritonops._ops.sampling.random import TICK
from tritonops._ops.sampling.requests import LabelDraws, RowDraws
from tritonops._ops.sampling.shuffle import in_passes
from tritonops._runtime.atomic import commit
from tritonops._runtime.call import Call, pointer
from tritonops._runtime.library import Operator
from tritonops._runtime.schema import ending_in

WARP = 32  # rows for a program, whose lanes share the work of hashing
ORDER = (
    "Tensor? bounds, Tensor? members, Tensor? subset, SymInt length, SymInt count, str way, "
    "int per_label, int rank, int world_size"
)


class StreamOrder(NamedTuple):
    """How a stream goes through its rows. The tables are those of `draws.py`."""

    bounds: Any  # the running sums of weights, or where each label starts
    members: Any
    subset: Any
    length: int
    count: int  # type: ignore[assignment]
    way: str  # "in order", "shuffled", "uniform", "weighted", "mixture" or "by label"
    per_label: int
    rank: int
    world_size: int

    def fill(self, out: Tensor, key: Any, step: Any) -> None:
        """With the batches from `step` on. Both numbers are 0-d tensors, or for NumPy ints."""
        twin: Any = draws_on_cpu if isinstance(step, int) else draws
        first = step * self.count * self.world_size + self.rank
        if self.way == "by label":
            slots = self.count // self.per_label
            tables = self.bounds, self.members, self.subset
            batches = out.view(-1, slots, self.per_label)
            twin.draw_by_label(LabelDraws(batches, *tables, key, step, self.rank * slots))
        elif self.way == "mixture":
            draw_mixed(
                MixedDraws(out, *self[:3], key, first, self.world_size), twin is draws_on_cpu
            )
        elif self.way in ("uniform", "weighted"):
            among = self.bounds, self.subset, self.length
            twin.draw_rows(RowDraws(out, *among, key, first, self.world_size))
        else:
            key = key if self.way == "shuffled" else None
            rows = in_passes(first, len(out), self.world_size, self.length, key)
            rows = torch.from_numpy(rows) if twin is draws_on_cpu else rows
            out.copy_(rows if self.subset is None else self.subset[rows])


class DrawNextArguments(NamedTuple):
    """The arguments of `draw_next`, as tensors or layouts."""

    words: Any  # the `rng_state`
    steps: Any
    order: StreamOrder

    def rows(self) -> Layout:
        rng_state, _, order = self
        check_vectors(rng_state, 1, bounds=order.bounds, members=order.members, subset=order.subset)
        return dense((order.count,), torch.int64, rng_state.device)


def _reference(args: DrawNextArguments) -> Tensor:
    (rng_state, steps, order), step = args, args.words[1] // TICK
    order.fill(out := rng_state.new_empty(order.count), rng_state[2], step)
    commit([(rng_state[1:2].add_, TICK), (steps.copy_, step + 1)])
    return out


def plan_next(call: Call, out: Layout, args: DrawNextArguments) -> None:
    rng_state, steps, order = args
    entries = order.bounds.shape[0] if order.bounds else 0
    call.launch(
        draw_next_kernel,
        -(-order.count // WARP),
        warps=1,
        wide=True,
        out=pointer(out),
        rng_state=pointer(rng_state),
        steps=pointer(steps),
        bounds=pointer(order.bounds, "int64"),
        members=pointer(order.members, "int64"),
        subset=pointer(order.subset, "int64"),
        count=order.count,
        length={"by label": entries - 1, "mixture": entries // 3}.get(order.way, order.length),
        rank=order.rank,
        world_size=order.world_size,
        per_label=order.per_label,
        WAY=order.way,
        ROW="uint32" if order.way == "shuffled" and order.length < 2**31 else "uint64",
        MEMBERS=order.members is not None,
        SUBSET=order.subset is not None,
        BLOCK=WARP,
    )


def drawing_ahead(rows: int) -> Callable[..., Tensor]:
    """`draw_next` in NumPy, for about so many rows at once. Later calls need the same tables."""
    kept: dict[tuple[int, int], Tensor] = {}

    def draw(rng_state: Tensor, steps: Tensor, order: StreamOrder) -> Tensor:
        state, size = numpy_view(rng_state), order.count
        step, key, batches = int(state[1]) // TICK, int(state[2]), max(rows // size, 1)
        first = step - step % batches
        if batches == 1 or (key, first) not in kept:
            order.fill(drawn := rng_state.new_empty(batches * size), key, first)
            kept.clear()
            kept[key, first] = drawn
        batch = kept[key, first] if batches == 1 else kept[key, first].view(-1, size)[step - first]
        advance = (setitem, state, 1, (step + 1) * TICK), (setitem, numpy_view(steps), (), step + 1)
        commit(advance)
        return batch

    return draw


draw_next = Operator(
    f"_draw_next_(Tensor(a!) words, Tensor(b!) steps, {ORDER}) -> Tensor",
    result=DrawNextArguments.rows,
    reference=_reference,
    plan=plan_next,
    on_cpu=lambda call, _, args: call.torch(lambda args: drawing_ahead(1)(*args), args),
    arguments=ending_in(DrawNextArguments, StreamOrder),
    draws=True,
).call
