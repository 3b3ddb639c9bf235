"""A stream's next batch: drawing its rows and reading them, prepared as one call."""

from typing import Any, NamedTuple

from tritonops._ops.read.gather import gather_span, reads_of
from tritonops._ops.read.job import Selection
from tritonops._ops.read.plan import plan_reads, results
from tritonops._ops.sampling.random import take_back
from tritonops._ops.sampling.stream import (
    ORDER,
    DrawNextArguments,
    StreamOrder,
    draw_next,
    drawing_ahead,
    plan_next,
)
from tritonops._runtime.call import Call
from tritonops._runtime.library import Composite
from tritonops._runtime.schema import ending_in

_ROWS_AHEAD = 2**13  # on the CPU: they and their temporaries stay in its cache


class _Batch(NamedTuple):
    """The arguments of `NEXT_BATCH`, as tensors or layouts."""

    fields: Any
    convert: str
    statistics: Any
    kinds: str
    words: Any  # the `rng_state`
    steps: Any
    order: StreamOrder


def _read(
    rows: Any, steps: Any, fields: Any, text: str, means: Any, rng_state: Any, kinds: str
) -> Any:
    try:
        return gather_span.call(fields, rows, 0, rows.shape[0], text, means, rng_state, kinds)
    except BaseException:
        take_back(rng_state)
        steps.sub_(1)
        raise


def _apart(args: _Batch) -> Any:
    fields, text, statistics, kinds, rng_state, steps, order = args
    return _read(
        draw_next(rng_state, steps, *order), steps, fields, text, statistics, rng_state, kinds
    )


def _plan(call: Call, args: _Batch) -> Any:
    fields, text, statistics, kinds, rng_state, steps, order = args
    drawing = DrawNextArguments(rng_state, steps, order)
    rows = call.allocate(drawing.rows())
    reads = reads_of(fields, Selection(rows, rng_state), text, statistics, kinds)
    outs = list(map(call.allocate, results(reads)))
    plan_next(call, rows, drawing)
    plan_reads(call, outs, reads)
    return outs


def _on_cpu(call: Call, args: _Batch) -> Any:
    """The stream holds its own prepared calls, so these always have the same tables."""
    fields, text, statistics, kinds, rng_state, steps, order = args
    rows = call.torch(drawing_ahead(_ROWS_AHEAD), rng_state, steps, order)
    return call.torch(_read, rows, steps, fields, text, statistics, rng_state, kinds)


NEXT_BATCH = Composite(
    "_next_batch_(Tensor[] fields, str convert, Tensor[]? statistics, str kinds, "
    f"Tensor(a!) words, Tensor(b!) steps, {ORDER}) -> ()",
    _apart,
    _plan,
    _on_cpu,
    arguments=ending_in(_Batch, StreamOrder),
)
