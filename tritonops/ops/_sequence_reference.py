"""The labelled cache in plain torch: the same entries and draws as `kernels/sequence.py`.

No step's cost depends on the size of the cache, and off the CPU no step reads a value on the host.
"""

import torch
from torch import Tensor

from tritonops._dtypes import indexable
from tritonops._random import next_key, random_bits
from tritonops.ops._index import put_rows

OCCUPIED, BAD_ROW = 2, 3  # places in `state`


def whole_labels(labels: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The labels as int64, and whether each is a whole number in `range(low, high)`."""
    if labels.is_floating_point():
        labels = labels if labels.dtype == torch.float64 else labels.float()
        whole = labels.where(labels.abs() < 2.0**62, 0.5).long()
        return whole, (whole == labels) & (whole >= low) & (whole < high)
    whole = labels.long()
    return whole, (whole >= (max(low, 0) if labels.dtype == torch.uint64 else low)) & (whole < high)


def check_labels(labels: Tensor, label_start: int, rings: int | None) -> None:
    """Refuse bad labels that are on the CPU. `rings=None` leaves the range open above."""
    if not labels.is_cpu or not labels.numel():
        return
    end = 2**62 if rings is None else label_start + rings
    values = (labels.double() if labels.is_floating_point() else labels).numpy()
    low, high = values.min().item(), values.max().item()
    if label_start <= low and high < end and (values.dtype.kind != "f" or not (values % 1).any()):
        return
    row = int(whole_labels(labels, label_start, end)[1].byte().argmin())
    upper = "up" if rings is None else f"to {end - 1}"
    raise ValueError(
        f"labels[{row}] is {values[row]}; labels must be whole numbers from {label_start} {upper} "
        "(see label_start and num_labels)"
    )


def rings_of(labels: Tensor, label_start: int, rings: int, state: Tensor) -> Tensor:
    """Each row's ring. A bad label raises on the CPU; elsewhere it is recorded, and gives -1."""
    if labels.is_cpu:
        check_labels(labels, label_start, rings)
        return labels.long() - label_start
    whole, good = whole_labels(labels, label_start, label_start + rings)
    rows = torch.arange(1, len(labels) + 1, device=labels.device).masked_fill_(good, 0)
    state.scatter_reduce_(0, torch.full_like(rows, BAD_ROW), rows, "amax")
    return torch.where(good, whole - label_start, -1)


def insert(
    cache: Tensor, counts: Tensor, occupied: Tensor, state: Tensor, data: Tensor, rings: Tensor
) -> Tensor:
    if not len(rings):
        return rings
    size, good = cache.shape[1], rings >= 0
    ordered, order = rings.sort(stable=True)
    place = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    newer = place - torch.searchsorted(ordered, rings)
    older = torch.searchsorted(ordered, rings, right=True).sub_(place).sub_(1)
    rings = rings.clamp(min=0)
    tickets = counts.index_select(0, rings).add_(older)
    counts.index_add_(0, rings, good.long())

    opens = good & (tickets == 0)
    if not opens.is_cpu or opens.any():
        opened = opens.sum()
        put_rows(occupied, state[OCCUPIED] + opened - opens.cumsum(0), rings, opens)
        state[OCCUPIED : OCCUPIED + 1].add_(opened)

    survives = good & (newer < size)
    entries = tickets.remainder_(size).add_(rings, alpha=size).where(survives, -1)
    put_rows(indexable(cache).flatten(0, 1), entries, indexable(data), survives)
    return entries


def _below(bits: Tensor, bound: Tensor) -> Tensor:
    return ((bits & 0xFFFFFFFF) * bound) >> 32


def sample(
    out: Tensor,
    cache: Tensor,
    counts: Tensor,
    occupied: Tensor,
    state: Tensor,
    data: Tensor,
    rings: Tensor,
    entries: Tensor | None,
    positive_step: int,
) -> tuple[Tensor, Tensor]:
    """Fill `out`, and return the ring of each slot and each row's validity."""
    (slots, rows), size, device = out.shape[:2], cache.shape[1], out.device
    if not rows:
        return rings.new_empty(0, slots), rings.new_empty(0, dtype=torch.bool)
    places = torch.arange(rows, slots * rows, device=device).view(slots - 1, rows)
    bits = random_bits(next_key(state), places)
    good, ring = rings >= 0, rings.clamp(min=0)
    held = counts.index_select(0, ring).clamp_(max=size)

    filled = state[OCCUPIED : OCCUPIED + 1]
    rivals = filled - held.sign()
    drawn = (good & (rivals > 0)).repeat(slots - 1, 1)
    rival = occupied.take(_below(bits >> 32, rivals))
    rival = torch.where(rival == ring, occupied.take(filled - 1), rival)
    entry = _below(bits, counts.take(rival).clamp_(max=size)).add_(rival, alpha=size)

    if positive_step:
        own = torch.full_like(ring, -1) if entries is None else entries
        is_cached = own >= 0
        peers = held - is_cached.long()
        peer = _below(bits[0], peers).add_(ring, alpha=size)
        peer += is_cached & (peer >= own)
        for table, value in ((entry, peer), (rival, ring), (drawn, good & (peers > 0))):
            table[0, ::positive_step] = value[::positive_step]

    target, anchors = indexable(out), indexable(data)
    target[0] = anchors
    partners = target[1:]
    flat = indexable(cache).flatten(0, 1)
    torch.index_select(flat, 0, entry.where(drawn, 0).flatten(), out=partners.flatten(0, 1))
    if not drawn.is_cpu or not drawn.all():
        mask = drawn.view(*drawn.shape, *[1] * (data.dim() - 1))
        torch.where(mask, partners, anchors, out=partners)
    return torch.cat([rings[:, None], rival.where(drawn, rings).T], 1), drawn.all(0)
