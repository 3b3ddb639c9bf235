"""The label cache's operators: inserting, drawing, and both at once for `DataSequence`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_plain_numbers
from tritonops._core.layout import Layout, dense, is_contiguous
from tritonops._ops.label_cache import on_cpu, reference
from tritonops._ops.label_cache.plan import plan_batch
from tritonops._ops.label_cache.state import MAX_NEGATIVES, MAX_ROWS_WITH_IDS, Arguments
from tritonops._runtime.backend import in_backward_pass
from tritonops._runtime.call import Call
from tritonops._runtime.library import Operator
from tritonops._runtime.monitor import monitored
from tritonops._runtime.schema import by_name

Outs = tuple[Layout, Layout, Layout]


def cache_insert_(
    cache: Tensor,
    counts: Tensor,
    occupied: Tensor,
    state: Tensor,
    data: Tensor,
    labels: Tensor,
    label_start: int = 0,
) -> Tensor:
    """Insert each row of a batch into the cache of its label: the first step of `DataSequence`.

    Earlier rows count as newer. The first four tensors are the state. They are contiguous, and
    start as zeros apart from the seed. Only this operator and `sample_sequences_` should change
    `counts`, `occupied` and `state`: other values give meaningless draws, or `ValueError` on the
    CPU, but never an access out of bounds. Neither operator takes ids.

    Args:
        cache: `(num_labels, cache_size, ...)`, the most recent items of each label.
        counts: `(num_labels,)` int64, the number of items ever inserted for each label.
        occupied: `(num_labels,)` int64, the labels that hold items, in order of arrival.
        state: `(4,)` int64: the seed, a counter, the number of labels held, and the last bad row +
            1.
        data: `(N, ...)`, of the cache's dtype.
        labels: N integers. A bad one raises `ValueError` on the CPU. On a GPU its row is skipped,
            and recorded in `state`.
        label_start: The lowest label.

    Returns:
        Each row's position in `cache.flatten(0, 1)`, or -1 if newer rows have pushed it out.

    Examples:
        >>> state = [torch.zeros(2, 4), *(torch.zeros(n, dtype=torch.int64) for n in (2, 2, 4))]
        >>> tritonops.cache_insert_(*state, torch.tensor([5.0, 6, 7]), torch.tensor([0, 1, 0]))
        tensor([1, 4, 0])
    """
    return _insert(cache, counts, occupied, state, data, labels, label_start)


def sample_sequences_(
    cache: Tensor,
    counts: Tensor,
    occupied: Tensor,
    state: Tensor,
    data: Tensor,
    labels: Tensor,
    entries: Tensor | None = None,
    label_start: int = 0,
    k: int = 0,
    balance_matches: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw partners from the cache for each row of a batch: the second step of `DataSequence`.

    `cache`, `counts`, `occupied`, `state` and `label_start` are as in `cache_insert_`, and `k` and
    `balance_matches` as in `DataSequence`. Only `state` is written, so that the next call draws
    afresh.

    Args:
        data: `(N, ...)`, the anchors.
        labels: Their N labels.
        entries: What `cache_insert_` returned for this batch, so that no row is its own positive.
            None if the batch was not inserted.

    Returns:
        The `data`, `labels` and `valid` that `nn.Sequences` describes.

    Examples:
        >>> state = [torch.zeros(2, 4), *(torch.zeros(n, dtype=torch.int64) for n in (2, 2, 4))]
        >>> batch = torch.tensor([5.0, 6, 7]), torch.tensor([0, 1, 0])
        >>> entries = tritonops.cache_insert_(*state, *batch)
        >>> tritonops.sample_sequences_(*state, *batch, entries, k=1)[0][:, 0]
        tensor([5., 7., 6.])
    """
    state_and_batch = (cache, counts, occupied, state, data, labels)
    return _sample(*state_and_batch, entries, label_start, k, balance_matches)


def _check(args: Arguments) -> None:
    cache, data, labels, label_start = args.cache, args.data, args.labels, args.label_start
    entries = ("entries",) if args.entries else ()
    if len(cache.shape) < 2 or 0 in cache.shape[:2] or not is_contiguous(cache):
        raise ValueError(f"cache is {tuple(cache.shape)}; give a contiguous (labels, size, ...)")
    if not data.shape or (data.shape[1:], data.dtype) != (cache.shape[2:], cache.dtype):
        raise ValueError(
            f"data is {data.dtype} of shape {tuple(data.shape)}, but the cache holds "
            f"{cache.dtype} items of shape {tuple(cache.shape[2:])}"
        )
    if labels.shape != data.shape[:1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; give one for each of {data.shape[0]} rows"
        )
    if labels.dtype.is_complex:
        raise TypeError(f"labels is {labels.dtype}; give whole numbers in a real dtype")
    if abs(label_start) > 2**61:
        raise ValueError(f"label_start is {label_start}; it must be within 2**61 of zero")
    lengths = {"counts": cache.shape[0], "occupied": cache.shape[0], "state": 4}
    for name, length in (lengths | dict.fromkeys(entries, data.shape[0])).items():
        layout = getattr(args, name)
        fits = (tuple(layout.shape), layout.dtype) == ((length,), torch.int64)
        if not (fits and is_contiguous(layout)):
            raise ValueError(f"{name} must be a contiguous int64 tensor of shape ({length},)")


def _check_ids(cache: Layout, labels: Layout, cached_ids: Layout, ids: Layout) -> None:
    check_plain_numbers("ids", ids.dtype)
    rows = labels.shape[0]
    if ids.shape != labels.shape:
        raise ValueError(f"ids has shape {tuple(ids.shape)}; give one for each of {rows} rows")
    if rows > MAX_ROWS_WITH_IDS:
        raise ValueError(
            f"data has {rows} rows; with ids, split it into batches of up to {MAX_ROWS_WITH_IDS:,}"
        )
    shape = tuple(cache.shape[:2])
    fits = (tuple(cached_ids.shape), cached_ids.dtype) == (shape, torch.int64)
    if not (fits and is_contiguous(cached_ids)):
        raise ValueError(f"cached_ids must be a contiguous int64 tensor of shape {shape}")


def _outs(args: Arguments) -> Outs:
    _check(args)
    data, k = args.data, args.k
    if not 0 <= k <= MAX_NEGATIVES:
        raise ValueError(f"k is {k}; it must be from 0 to {MAX_NEGATIVES}")
    if args.ids:
        _check_ids(args.cache, args.labels, args.cached_ids, args.ids)
    return (
        dense((2 + k, *data.shape), data.dtype, data.device),
        dense((data.shape[0], 2 + k), torch.int64, data.device),
        dense(data.shape[:1], torch.bool, data.device),
    )


def _check_labels(args: Arguments) -> None:
    on_cpu.highest_label(args.labels, args.label_start, len(args.counts))
    if args.ids is not None:
        on_cpu.checked_ids(args.ids)


def _operator(schema: str, **options: Any) -> Operator:
    arguments = by_name(Arguments, schema)
    return Operator(schema, check_values=_check_labels, arguments=arguments, **options)


def _insert_result(args: Arguments) -> Layout:
    _check(args)
    return dense(args.labels.shape, torch.int64, args.labels.device)


def _insert_on_cpu(call: Call, entries: Layout, args: Arguments) -> Layout | None:
    if call.overlaps([args.data], [args.cache]):
        return None
    if entries.numel:
        call.torch(on_cpu.insert, entries, args)
    return entries


_insert = _operator(
    "cache_insert_(Tensor(a!) cache, Tensor(b!) counts, Tensor(c!) occupied, Tensor(d!) state, "
    "Tensor data, Tensor labels, int label_start=0) -> Tensor",
    result=_insert_result,
    reference=reference.insert,
    plan=lambda call, out, args: plan_batch(call, args._replace(insert=True, entries=out)),
    on_cpu=_insert_on_cpu,
).call


def _draw_in_torch(args: Arguments) -> tuple[Tensor, ...]:
    _refuse_if(args.insert is not None and in_backward_pass())
    return reference.sample(args)


def _plan_draw(call: Call, outs: Outs, args: Arguments) -> None:
    _refuse_if(args.insert is not None and call.holds(in_backward_pass))
    plan_batch(call, args, outs)


def _draw_on_cpu(call: Call, outs: Outs, args: Arguments) -> Outs:
    _refuse_if(args.insert is not None and call.holds(in_backward_pass))
    if args.labels.numel:
        call.torch(on_cpu.sample, list(outs), args, args.positive_step())
    return outs


def _refuse_if(recomputing: bool) -> None:
    if recomputing:
        raise RuntimeError(
            "DataSequence was called during a backward pass, as torch.utils.checkpoint does. It "
            "would draw other partners and give a wrong gradient; call it before the checkpointed "
            "part, and pass its output in"
        )


_drawing_operator = partial(
    _operator,
    result=_outs,
    reference=monitored(_draw_in_torch, lambda given: given[0].state),
    plan=_plan_draw,
    on_cpu=_draw_on_cpu,
    draws=True,
)

_sample = _drawing_operator(
    "sample_sequences_(Tensor cache, Tensor counts, Tensor occupied, Tensor(a!) state, "
    "Tensor data, Tensor labels, Tensor? entries=None, int label_start=0, int k=0, "
    "bool balance_matches=True) -> (Tensor, Tensor, Tensor)",
).call

data_sequence = _drawing_operator(
    "_data_sequence_(Tensor(a!) cache, Tensor(b!) counts, Tensor(c!) occupied, Tensor(d!) state, "
    "Tensor data, Tensor labels, bool insert, int label_start, int k, bool balance_matches, "
    "Tensor(e!)? eval_clock=None) -> (Tensor, Tensor, Tensor)",
)

data_sequence_with_ids = _drawing_operator(
    "_data_sequence_with_ids_(Tensor(a!) cache, Tensor(b!) counts, Tensor(c!) occupied, "
    "Tensor(d!) state, Tensor data, Tensor labels, Tensor(e!) cached_ids, Tensor ids, bool insert, "
    "int label_start, int k, bool balance_matches, Tensor(f!)? eval_clock=None) "
    "-> (Tensor, Tensor, Tensor)",
)
