"""The operators that sample a replay buffer: one draws steps, and one reads their fields.

Torch cannot compile an operator that both writes and returns a list, so tracers see these two. An
eager call is `SAMPLE`, which prepares both as one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.layout import Layout, dense, layout_of
from tritonops._ops.images.recipe import Recipe, decode_recipes
from tritonops._ops.images.reference import apply_recipe
from tritonops._ops.read.field import Dense
from tritonops._ops.read.job import Selection
from tritonops._ops.read.plan import Read, plan_reads, reading_operator, results
from tritonops._ops.replay import reference
from tritonops._ops.replay.draw.on_cpu import HostSampler
from tritonops._ops.replay.draw.plan import plan_draw
from tritonops._ops.replay.fields import REST, sources
from tritonops._ops.replay.keys.ops import whole_starts
from tritonops._ops.replay.keys.plan import plan_whole_starts
from tritonops._ops.replay.keys.reference import check_whole
from tritonops._ops.replay.on_cpu import kept_views
from tritonops._ops.replay.state import DrawArguments, Draws, Request
from tritonops._ops.sampling.random import take_back
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.backend import on_host
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.library import Composite, Operator
from tritonops._runtime.monitor import monitored
from tritonops._runtime.schema import ending_in

Layouts = Sequence[Layout]
Tensors = list[Tensor]

_REQUEST = (
    "int frames, SymInt count, SymInt reach, bool windows, float gamma, Tensor? beta_tensor, "
    "float beta, bool across=False, Tensor? keys=None, Tensor? settings=None"
)


def _draws(device: torch.device, request: Request) -> Draws[Layout]:
    count, length = request.count, request.reach if request.windows else 1
    shape = (count, length) if request.windows else (count,)
    dtypes = [torch.int64] + [torch.float32] * 3 + [torch.bool] * 3
    rows = dense((3, count * length), torch.int64, device)
    return Draws(rows, *(dense(shape, dtype, device) for dtype in dtypes))


def _draw_on_cpu(call: Call, out: Layouts, args: DrawArguments) -> tuple[Layout, ...] | None:
    def draw(buffer: HostSampler, out: Tensors, state: Tensor, request: Request) -> None:
        rows = numpy_view(out[0])
        rows[:], missing = buffer.draw(out[1:], state, request)
        if missing is not None:
            rows[:, missing] = -1

    if not args.request.count:
        return None
    buffer = kept_views(call, HostSampler, args.ring, (), args.request.frames)
    call.torch(draw, buffer, list(out), args.state, args.request)
    return tuple(out)


draw_steps = Operator(
    f"_replay_draw_(Tensor[] ring, Tensor(a!) state, {_REQUEST}) "
    f"-> ({', '.join(['Tensor'] * len(Draws._fields))})",
    result=lambda args: tuple(_draws(args.state.device, args.request)),
    reference=monitored(reference.draw, lambda given: given[0].state),
    plan=plan_draw,
    on_cpu=_draw_on_cpu,
    check_values=lambda args: reference.check_enough(args.ring, args.request),
    arguments=ending_in(DrawArguments, Request),
    per_call=["beta"],
    draws=True,
).call


def _reads(
    stores: Any,
    rows: Any,
    frames: int,
    observations: int,
    text: str,
    next_obs: bool,
    stacks: str,
    statistics: Any,
    generator: Any,
    length: int,
) -> list[Read]:
    """`text` has a recipe for each field of `obs`, which serves `next_obs` too."""
    recipes, reads = decode_recipes(text, statistics, observations), []
    layouts = [layout_of(store) if isinstance(store, Tensor) else store for store in stores]
    for store, role, view, _ in sources(layouts, frames, observations, next_obs, stacks):
        source = view if isinstance(rows, Layout) else stores[store].as_strided(*view[:2])
        chosen = Selection(rows.select(0, role), generator, 0, role, length, lenient=True)
        recipe = Recipe() if role == REST else recipes[store % observations]
        reads.append(Read(Dense([source]), chosen, recipe, "obs"))
    return reads


_read = reading_operator(
    "_replay_read(Tensor[] stores, Tensor rows, int frames, int observations, str convert, "
    'bool next_obs=True, str stacks="", Tensor[]? statistics=None, Tensor? generator=None, '
    "SymInt length=1) -> Tensor[]",
    _reads,
    gradient=NO_GRADIENT,
).call


class _Sampling(NamedTuple):
    """The arguments of `SAMPLE`, as tensors or layouts."""

    ring: Any
    state: Any
    stores: Any
    statistics: Any
    observations: int
    convert: str
    next_obs: bool
    stacks: str
    whole: bool  # the windows start at keys that `whole_starts` draws
    request: Request

    def reading(self, rows: Any) -> tuple[Any, ...]:
        """The arguments of `_read`. An Augment reads the clock that the draw has just advanced."""
        request = self.request
        fields = request.frames, self.observations, self.convert, self.next_obs, self.stacks
        length = request.reach if request.windows else 1
        return self.stores, rows, *fields, self.statistics, self.state, length

    def given(self, drawn: Sequence[Any]) -> list[Any]:
        """Of the `Draws`, those from `key` on. Only windows have `valid`."""
        return list(drawn[1:] if self.request.windows else drawn[1:-1])


def _sample(args: _Sampling) -> tuple[Tensors, Tensors]:
    ledger, state, request, ticked = args.ring, args.state, args.request, args.whole
    if args.whole:
        request = request._replace(keys=whole_starts(ledger, state, request.count, request.reach))
    try:
        drawn = draw_steps(ledger, state, *request)
        ticked = ticked or request.keys is None
        return _read(*args.reading(drawn[0])), args.given(drawn)
    except BaseException:
        if ticked:
            take_back(state)
        raise


def _plan_sample(call: Call, args: _Sampling) -> tuple[Layouts, Layouts]:
    ring, state, request = args.ring, args.state, args.request
    draws = _draws(call.device, request)
    rows, *drawn = map(call.allocate, [draws.rows, *args.given(draws)])
    reads = _reads(*args.reading(rows))
    outs = list(map(call.allocate, results(reads)))
    if on_host(call.device) and args.whole:
        call.torch(check_whole, ring, state, request.count, request.reach)
    elif on_host(call.device):
        call.torch(reference.check_enough, ring, request)
    if args.whole:
        keys = call.allocate(dense((request.count,), torch.int64, call.device))
        plan_whole_starts(call, keys, ring, state, request.count, request.reach)
        request = request._replace(keys=keys)
    plan_draw(call, [rows, *drawn], DrawArguments(ring, state, request))
    plan_reads(call, outs, reads)
    return outs, drawn


def _sample_on_cpu(call: Call, args: _Sampling) -> TorchStep | None:
    """In NumPy, on views that are kept from call to call."""
    ledger, state, stores, _, observations, _, next_obs, stacks, whole, request = args
    draws = _draws(call.device, request)
    reads = _reads(*args.reading(draws.rows))
    plain = all(read.recipe.is_plain(len(read.field.tensors[0].shape)) for read in reads)
    if whole or not request.count or not plain:
        return None
    converted = [(i, read.recipe) for i, read in enumerate(reads) if read.recipe.convert]
    fields = sources(stores, request.frames, observations, next_obs, stacks)

    def sample(
        buffer: HostSampler, outs: Tensors, drawn: Tensors, state: Tensor, request: Request
    ) -> tuple[Tensors, Tensors]:
        rows, missing = buffer.draw(drawn, state, request)
        try:
            buffer.read(outs, fields, rows)
            for i, recipe in converted:
                outs[i] = apply_recipe(outs[i], recipe)
        except BaseException:
            if request.keys is None:
                take_back(state)
            raise
        for out in outs if missing is not None else ():
            numpy_view(out)[missing] = 0
        return outs, drawn

    raw = [call.allocate(field.raw(draws.rows.shape[1])) for field in fields]
    drawn = list(map(call.allocate, args.given(draws)))
    buffer = kept_views(call, HostSampler, ledger, stores, request.frames, observations, stacks)
    return call.torch(sample, buffer, raw, drawn, state, request)


# Gives the fields, with a row for each step of a window, and the draws.
SAMPLE = Composite(
    "_replay_sample_(Tensor[] ring, Tensor(a!) state, Tensor[] stores, Tensor[]? statistics, "
    f"int observations, str convert, bool next_obs, str stacks, bool whole, {_REQUEST}) -> ()",
    _sample,
    _plan_sample,
    _sample_on_cpu,
    per_call=["beta"],
    arguments=ending_in(_Sampling, Request),
)
