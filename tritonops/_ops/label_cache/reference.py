"""The label cache in plain torch: the same entries and draws as its kernels.

No step reads a value on the host, and only the search for ids costs more for a larger cache. All is
computed first and written in one `commit`, so an interrupted call leaves no trace.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import indexable
from tritonops._ops.label_cache.state import BAD_ROW, CLOCK, FILLED, LABEL_LIMIT, SEED, Arguments
from tritonops._ops.sampling.random import TICK, random_bits, stream_key
from tritonops._runtime.atomic import commit

COMPARED_IDS = 2**20  # at once, which bounds the memory of a search
Write = tuple[Any, ...]  # as `commit` takes it


class _Arrivals(NamedTuple):
    """What a batch adds to the counters. A draw must see it before it is written."""

    labels: Tensor  # of all rows, sorted
    opened: Tensor  # the labels that get their first item, in order, and then padding
    openings: Tensor | int  # how many those are


def insert(args: Arguments) -> Tensor:
    """Returns the entries."""
    if not len(args.labels):
        return args.counts.new_empty(0)
    label, new_state = _read_labels(args)
    entries, _, writes = _arrival(args, label, new_state)
    commit([*writes, _store(args.cache, entries, args.data), (args.state.copy_, new_state)])
    return entries


def sample(args: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The data, labels and validity of a draw, which may first insert the batch."""
    cache, counts, _, state, data, labels, label_start, *_ = args
    entries, eval_clock, out = (
        args.entries,
        args.eval_clock,
        data.new_empty(2 + args.k, *data.shape),
    )
    if not len(labels):
        return out, counts.new_empty(0, len(out)), counts.new_empty(0, dtype=torch.bool)
    ids, whole = (None, True) if args.ids is None else whole_ids(args.ids)
    label, new_state = _read_labels(args, whole)
    arrivals, writes = _Arrivals(label[:0], label, 0), list[Write]()
    if ids is not None and args.insert:
        entries, arrivals, writes = _insertion_by_id(args, label, new_state, ids)
    elif ids is not None:
        entries = _entries(label, _find(args.cached_ids, counts, label, ids), cache.shape[1])
    elif args.insert:
        entries, arrivals, writes = _arrival(args, label, new_state)
        writes.append(_store(cache, entries, data))
    own = torch.full_like(label, -1) if entries is None else entries
    key = stream_key(state[SEED], state[CLOCK] + (0 if eval_clock is None else eval_clock[0]))
    picks, shown, drawn = _draw(args, arrivals, label, own, key)
    writes.append(((new_state[CLOCK : CLOCK + 1] if eval_clock is None else eval_clock).add_, TICK))

    target = indexable(out)
    anchors, partners = target[0].copy_(indexable(data)), target[1:]
    mask = drawn.view(*drawn.shape, *[1] * (data.dim() - 1))
    items = indexable(cache).flatten(0, 1)
    writes.append((partial(torch.index_select, out=partners.flatten(0, 1)), items, 0, picks))
    writes.append((partial(torch.where, out=partners), mask, partners, anchors))
    result = out, torch.cat([label[:, None], shown.T], 1) + label_start, drawn.all(0)
    commit([*writes, (state.copy_, new_state)])
    return result


def whole_labels(labels: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The labels as int64, and whether each is a whole number in `range(low, high)`."""
    if labels.is_floating_point():
        labels = labels if labels.dtype == torch.float64 else labels.float()
        whole = labels.where(labels.abs() < float(LABEL_LIMIT), 0.5).long()
        return whole, (whole == labels) & (whole >= low) & (whole < high)
    whole = labels.long()
    return whole, (whole >= (max(low, 0) if labels.dtype == torch.uint64 else low)) & (whole < high)


def whole_ids(ids: Tensor) -> tuple[Tensor, Tensor | bool]:
    """The ids as int64, and whether each is a whole number."""
    if ids.is_floating_point():
        return whole_labels(ids, -LABEL_LIMIT, LABEL_LIMIT)
    return ids.long(), True


def _read_labels(args: Arguments, good_id: Tensor | bool = True) -> tuple[Tensor, Tensor]:
    """Each row's label or -1, and a copy of `state` that records the last bad row."""
    _, counts, _, state, _, labels, label_start, *_ = args
    whole, good = whole_labels(labels, label_start, label_start + len(counts))
    good &= good_id
    bad_row = torch.arange(1, len(labels) + 1, device=labels.device).masked_fill_(good, 0).amax()
    new_state = state.clone()
    new_state[BAD_ROW:].clamp_(min=bad_row)
    return torch.where(good, whole - label_start, -1), new_state


def _put(target: Tensor, index: Tensor, rows: Tensor, chosen: Tensor) -> Write:
    """`target[index[chosen]] = rows[chosen]`, without the wait for how many are chosen.

    The other rows repeat the first chosen write, or rewrite `target[0]` if there is none.
    """
    first, some = chosen.byte().argmax(), chosen.any()
    source = torch.arange(len(index), device=index.device).where(chosen, first)
    return target.index_put_, (index[source].where(some, 0),), rows[source].where(some, target[:1])


def _store(cache: Tensor, entries: Tensor, rows: Tensor) -> Write:
    return _put(indexable(cache).flatten(0, 1), entries, indexable(rows), entries >= 0)


def _entries(label: Tensor, tickets: Tensor, size: int) -> Tensor:
    return torch.where(tickets >= 0, label * size + tickets % size, -1)


def _occurrences(ordered: Tensor, label: Tensor) -> Tensor:
    return torch.searchsorted(ordered, label, right=True) - torch.searchsorted(ordered, label)


def _find(cached_ids: Tensor, counts: Tensor, label: Tensor, ids: Tensor) -> Tensor:
    """The ticket of the cached item with each row's label and id, or -1."""
    size, count = cached_ids.shape[1], counts[label].where(label >= 0, 0)
    place = torch.arange(size, device=label.device)
    found, step = torch.empty_like(label), max(COMPARED_IDS // size, 1)
    for some in (slice(start, start + step) for start in range(0, len(label), step)):
        same = (cached_ids[label[some]] == ids[some, None]) & (place < count[some, None])
        found[some] = place.where(same, -1).amax(1)
    return torch.where(found >= 0, count - 1 - (count - 1 - found) % size, -1)


def _first_rows(label: Tensor, ids: Tensor) -> Tensor:
    """For each row, the first one with its label and id."""
    keys = label * len(ids) + torch.searchsorted(ids.sort().values, ids.contiguous())
    ordered, order = keys.sort(stable=True)
    return order[torch.searchsorted(ordered, keys)]


def _insertion_by_id(
    args: Arguments, label: Tensor, new_state: Tensor, ids: Tensor
) -> tuple[Tensor, _Arrivals, list[Write]]:
    """The entry that holds each row's id afterwards, and the writes that put the batch in."""
    cache, counts, data, cached_ids = args.cache, args.counts, args.data, args.cached_ids
    first, known = _first_rows(label, ids), _find(cached_ids, counts, label, ids)
    is_first, size = first == torch.arange(len(first), device=first.device), cache.shape[1]
    entries, arrivals, writes = _arrival(args, label.where(is_first & (known < 0), -1), new_state)
    oldest = counts[label] + _occurrences(arrivals.labels, label) - size
    entries = entries.maximum(_entries(label, known.where(is_first & (known >= oldest), -1), size))
    writes += [_store(cache, entries, data), _store(cached_ids, entries, ids)]
    return entries[first], arrivals, writes


def _arrival(
    args: Arguments, label: Tensor, new_state: Tensor
) -> tuple[Tensor, _Arrivals, list[Write]]:
    """The entries of the labelled rows, and the counters' writes. It changes only `new_state`."""
    cache, counts, occupied, state, *_ = args
    (num_labels, size), rows, good = cache.shape[:2], len(label), label >= 0
    ordered, order = label.sort(stable=True)
    place = order.argsort()
    newer = place - torch.searchsorted(ordered, label)
    older = torch.searchsorted(ordered, label, side="right") - place - 1
    tickets = counts[label] + older
    entries = torch.where(good & (newer < size), label * size + tickets % size, -1)

    opens = good & (tickets == 0)
    openings, filled = opens.sum(), state[FILLED].clamp(0, num_labels)
    turn = openings - opens.cumsum(0)
    opened = label.new_zeros(rows + 1).scatter_(0, turn.where(opens, rows), label)
    new_state[FILLED] = (filled + openings).clamp(max=num_labels)
    writes = [
        _put(counts, label, tickets + 1, good & (newer == 0)),
        _put(occupied, filled + turn, label, opens & (filled + turn < num_labels)),
    ]
    return entries, _Arrivals(ordered, opened, openings), writes


def _below(bits: Tensor, bound: Tensor) -> Tensor:
    """A number under `bound`, from the low 32 bits."""
    return ((bits & 0xFFFFFFFF) * bound) >> 32


def _draw(
    args: Arguments, arrivals: _Arrivals, label: Tensor, own: Tensor, key: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each slot from 1 up and each row: its entry (flattened), its label, and if it has one."""
    cache, counts, occupied, state, *_ = args
    (num_labels, size), rows, slots = cache.shape[:2], len(label), 2 + args.k
    known = state[FILLED : FILLED + 1].clamp(0, num_labels)
    filled = (known + arrivals.openings).clamp(max=num_labels)

    def held_by(label: Tensor) -> Tensor:
        return (counts[label] + _occurrences(arrivals.labels, label)).clamp(0, size)

    def occupant(place: Tensor) -> Tensor:
        new = arrivals.opened[(place - known).clamp(0, rows - 1)]
        return occupied[place.clamp(min=0)].where(place < known, new).clamp(0, num_labels - 1)

    places = torch.arange(rows, slots * rows, device=label.device).view(slots - 1, rows)
    bits = random_bits(key, places)
    good, held = label >= 0, held_by(label)

    rivals = filled - held.sign()
    rival = occupant(_below(bits >> 32, rivals))
    # The last label cannot be drawn if the row's own is listed, so it stands in for that one.
    rival = torch.where(rival == label, occupant(filled - 1), rival)
    entry = rival * size + _below(bits, held_by(rival))
    drawn = (good & (rivals > 0)).repeat(slots - 1, 1)

    if positive_step := args.positive_step():
        peers = held - (own >= 0).long()
        peer = label * size + _below(bits[0], peers)
        peer += (own >= 0) & (peer >= own)
        for table, value in ((entry, peer), (rival, label), (drawn, good & (peers > 0))):
            table[0, ::positive_step] = value[::positive_step]
    return entry.where(drawn, 0).flatten(), rival.where(drawn, label), drawn
