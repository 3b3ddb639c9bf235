"""The operators that sample a replay buffer: one draws steps, and one reads their fields.

Torch cannot compile an operator that both writes and returns a list, so tracers see these two. An
eager call is `SAMPLE`, which prepares both as one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._core.layout import Layout, dense
from tritonops._ops.copy.converting import kernels_can_convert
from tritonops._ops.replay import reference
from tritonops._ops.replay.fields import Source, sources
from tritonops._ops.replay.on_cpu import KeptViews
from tritonops._ops.replay.state import Draws, Ledger, Request
from tritonops._ops.rows.gather import plan_gather
from tritonops._runtime.backend import HAS_TRITON, on_host
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.library import Operator
from tritonops._runtime.prepared import MISS
from tritonops._runtime.schema import parameters_of

if HAS_TRITON:
    from tritonops._ops.copy.tiles import Rows
    from tritonops._ops.replay.plan import plan_draw

Layouts = Sequence[Layout]
Tensors = list[Tensor]

_REQUEST = (
    "int frames, SymInt count, SymInt reach, bool windows, float gamma, Tensor? beta_tensor, "
    "float beta, bool across=False"
)


def _draws(device: torch.device, request: Request) -> Draws[Layout]:
    count, length = request.draws, request.reach if request.windows else 1
    shape = (count, length) if request.windows else (count,)
    dtypes = [torch.int64] + [torch.float32] * 3 + [torch.bool] * 3
    rows = dense((3, count * length), torch.int64, device)
    return Draws(rows, *(dense(shape, dtype, device) for dtype in dtypes))


def _plan_draw(call: Call, out: Layouts, ledger: Layouts, state: Layout, *request: Any) -> None:
    plan_draw(call, Draws(*out), Ledger(*ledger), state, Request(*request))


def _draw_on_cpu(
    call: Call, out: Layouts, ledger: Layouts, state: Layout, *request: Any
) -> tuple[Layout, ...]:
    views = KeptViews(ledger, (), Request(*request).frames)

    def draw(out: Tensors, ledger: Tensors, state: Tensor, *request: Any) -> None:
        rows = numpy_view(out[0])
        rows[:], missing = views.of(ledger).draw(out[1:], state, Request(*request))
        if missing is not None:
            rows[:, missing] = -1

    call.torch(draw, list(out), ledger, state, *request)
    return tuple(out)


draw_steps = Operator(
    f"_replay_draw_(Tensor[] ring, Tensor(a!) state, {_REQUEST}) "
    f"-> ({', '.join(['Tensor'] * len(Draws._fields))})",
    result=lambda ledger, state, *request: tuple(_draws(state.device, Request(*request))),
    reference=lambda ledger, state, *request: tuple(
        reference.draw(Ledger(*ledger), state, Request(*request))
    ),
    plan=_plan_draw,
    on_cpu=_draw_on_cpu,
    check_values=lambda ledger, state, *request: reference.check_enough(ledger, Request(*request)),
    per_call=["beta"],
    draws=True,
).call


def _plan_read(call: Call, outs: Layouts, rows: Layout, fields: Sequence[Source]) -> None:
    indices = [Rows("fill", rows.select(0, field.role)) for field in fields]
    plan_gather(call, outs, [f.rows for f in fields], indices, [f.convert for f in fields])
    for out, field in zip(outs, fields):
        if not kernels_can_convert(field.rows.dtype, field.convert):  # it converted the zeros too
            call.torch(_clear_missing, out, rows)


def _clear_missing(out: Tensor, rows: Tensor) -> None:
    reference.clear(out, rows[0] < 0)


_read = Operator(
    "_replay_read(Tensor[] stores, Tensor rows, int frames, int observations, str convert, "
    'bool next_obs=True, str stacks="") -> Tensor[]',
    result=lambda stores, rows, *how: [x.result(rows.shape[1]) for x in sources(stores, *how)],
    reference=reference.read,
    plan=lambda call, outs, stores, rows, *how: _plan_read(call, outs, rows, sources(stores, *how)),
).call


class _Sample:
    """Drawing and reading. Gives a list of the fields, and a list of `Draws` from `key` on.

    The fields have one row for each step of a window. Only windows have `valid`.
    """

    name = "_replay_sample_"
    parameters = parameters_of(
        f"(Tensor[] ring, Tensor(a!) state, Tensor[] stores, int observations, str convert, "
        f"bool next_obs, str stacks, {_REQUEST}) -> ()",
        per_call=["beta"],
    )

    def dispatch(self, *args: Any) -> tuple[Tensors, Tensors]:
        ledger, state, stores, observations, convert, next_obs, stacks, *rest = args
        request = Request(*rest)
        rows, *drawn = draw_steps(ledger, state, *rest)
        fields = _read(stores, rows, request.frames, observations, convert, next_obs, stacks)
        return fields, drawn if request.windows else drawn[:-1]

    autograd_anew = dispatch  # never called: the dispatcher does not know this operation

    def build(self, call: Call, on_kernels: bool, args: list[Any]) -> Any:
        ledger, state, stores, observations, convert, next_obs, stacks, *rest = args
        if not on_kernels and not on_host(call.device):
            return call.torch(self.dispatch, *args)
        request = Request(*rest)
        fields = sources(stores, request.frames, observations, convert, next_obs, stacks)
        rows, *drawn = _draws(call.device, request)
        drawn = list(map(call.allocate, drawn if request.windows else drawn[:-1]))
        if not on_kernels:
            raw = [call.allocate(field.raw(rows.shape[1])) for field in fields]
            views = KeptViews(ledger, stores, request.frames, observations, stacks)
            return _sample_on_cpu(call, views, fields, raw, drawn, ledger, state, stores, request)
        if on_host(call.device):
            call.torch(reference.check_enough, ledger, request)
        rows = call.allocate(rows)
        outs = [call.allocate(field.result(rows.shape[1])) for field in fields]
        plan_draw(call, Draws(rows, *drawn), Ledger(*ledger), state, request)
        _plan_read(call, outs, rows, fields)
        return outs, drawn

    def without_plan(self, *_: Any) -> Any:
        return MISS

    def differentiator(self, *_: Any) -> None:
        return None


def _sample_on_cpu(call: Call, views: KeptViews, fields: Sequence[Source], *args: Any) -> TorchStep:
    def sample(
        raw: Tensors,
        drawn: Tensors,
        ledger: Tensors,
        state: Tensor,
        stores: Tensors,
        request: Request,
    ) -> tuple[Tensors, Tensors]:
        buffer = views.of(ledger, stores)
        return buffer.read(raw, fields, *buffer.draw(drawn, state, request)), drawn

    return call.torch(sample, *args)


SAMPLE = _Sample()
