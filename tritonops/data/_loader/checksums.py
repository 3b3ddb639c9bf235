"""Telling whether two loaders have the same rows: a saved one and a new one, or those of ranks."""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import SubsetRandomSampler

from tritonops._ops.read.around import Around
from tritonops._ops.read.images import ImageRows
from tritonops._ops.read.packs import PackRows
from tritonops._ops.read.ragged import PaddedRows
from tritonops.data._loader.indices import LISTS, read_indices
from tritonops.data._loader.lengths import LengthSampler
from tritonops.data._loader.moving import moved_rows
from tritonops.data._loader.sources import Concat
from tritonops.data._loader.table import Table

_BESIDE = "; checksums: "  # in a setup, between an entry's description and its checksums
_UNKNOWN = "unknown"  # to a loader from a pickle that has none
_PARTS = "sizes of parts"
_MOST_ROWS, _MOST_BYTES = 256, 2**20  # of a field's values that ranks compare
_CPU = torch.device("cpu")


def checksums_of(table: Table, sampler: Any) -> dict[str, str]:
    """What a position depends on beside shapes, by the entry of the setup that it belongs to.

    `table` has not moved yet, since a move joins parts and applies indices.
    """
    found: dict[str, list[str]] = {}

    def note(entry: str, name: str, numbers: Any) -> None:
        found.setdefault(entry, []).append(f"{name} {_checksum(numbers):08x}")

    if table.indices is not None:
        note(table.data.names[0], "indices", table.indices)
    for entry, field in zip(table.data.names, table.fields):
        if isinstance(field, (PaddedRows, Around)):
            note(entry, "lengths", field.tensors[0] if isinstance(field, Around) else field.lengths)
        elif isinstance(field, PackRows):
            note(entry, "lengths", field.tensors[1])
        elif isinstance(field, ImageRows):
            note(entry, "sizes", field.tensors[0])
        if isinstance(values := field.tensors[-1], Concat) and len(values._parts) > 1:
            note(entry, _PARTS, np.array([len(x) for x in values._parts], np.int64))
    rows = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(rows, LISTS):
        note("sampler", "rows", read_indices("sampler", rows, len(table)))
    elif isinstance(sampler, LengthSampler):
        note("sampler", "lengths", sampler._lengths)
    return {entry: ", ".join(each) for entry, each in found.items()}


def with_checksums(entries: dict[str, str], checksums: dict[str, str] | None) -> dict[str, str]:
    """They have no keys of their own, for the reason that `write_state` gives."""
    known = dict.fromkeys(entries, _UNKNOWN) if checksums is None else checksums
    return {x: text + _BESIDE + known[x] if x in known else text for x, text in entries.items()}


def check_setup(ours: Mapping[str, Any], theirs: Mapping[str, Any], has_checksums: bool) -> None:
    """Refuse a state whose setup is `theirs`. Older versions have no checksums."""
    if (size := _size_for_other_ranks(ours, theirs)) is not None:
        ours = {**ours, "batch_size": size, "world_size": theirs["world_size"]}
    for name in {**ours, **theirs}:
        here, there = ours.get(name, "absent"), theirs.get(name, "absent")
        (plain, sums), (their_plain, their_sums) = (
            x.partition(_BESIDE)[::2] if isinstance(x, str) else (x, "") for x in (here, there)
        )
        if plain != their_plain:
            raise ValueError(
                f"state is from another loader: there {name} is {their_plain}, and here {plain}"
            )
        if has_checksums and _differ(sums, their_sums):
            raise ValueError(
                f"state is from a loader with other rows: the checksums of {name} are "
                f"({their_sums}) there, and ({sums}) here; seed the split and sort the files, or "
                "if the rows are meant to differ, set loader.seed and call set_epoch instead"
            )


def _size_for_other_ranks(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> int | None:
    """Their batch size, if they have other ranks whose steps take the same rows as ours."""
    size, ranks, sampler = (
        theirs.get("batch_size"),
        theirs.get("world_size"),
        ours.get("sampler", ""),
    )
    if not (type(size) is type(ranks) is int) or ranks == ours["world_size"]:
        return None
    total, obstacle = ours["batch_size"] * ours["world_size"], ""
    if "shard" in ours or "shard" in theirs:
        obstacle = "with shard, each rank has its own rows"
    elif sampler.startswith(("an iterable", "LengthSampler")):
        obstacle = "this sampler gives each number of ranks other batches"
    elif size * ranks != total:
        obstacle = f"batch_size * world_size must stay {size * ranks}, and is {total}"
    if obstacle:
        early = "; with several ranks, load it once the process group has started"
        raise ValueError(
            f"state is from another loader: there world_size is {ranks}, and here "
            f"{ours['world_size']}; {obstacle}" + early * (ours["world_size"] == 1)
        )
    return size


def _differ(ours: str, theirs: str) -> bool:
    """Parts are compared only with parts: one array may hold the same rows."""
    if _PARTS not in ours or _PARTS not in theirs:
        ours, theirs = (x.partition(_PARTS)[0].rstrip(", ") for x in (ours, theirs))
    return ours != theirs and _UNKNOWN not in (ours, theirs)


def sample_checksum(table: Table) -> int:
    """Of the values in some evenly spaced rows, wherever they lie. Synchronises with the GPU."""
    sums = []

    def take(source: Any, rows: Tensor, lengths: Tensor | None = None) -> Tensor:
        values = moved_rows("data", source, rows, _CPU, lengths)
        sums.append(_checksum(values))
        return values

    for field in table.fields:
        size = field.subset_bytes(table._rows_at(torch.zeros(1, dtype=torch.int64, device=_CPU)))
        count = min(_MOST_BYTES // max(size, 1) + 2, _MOST_ROWS)
        places = [(len(table) - 1) * i // (count - 1) for i in range(count)]
        field.subset(table._rows_at(torch.tensor(places, device=_CPU)), take)
    return _checksum(np.array(sums))


def _checksum(values: Any) -> int:
    if isinstance(values, Tensor):
        if values.is_meta or not values.numel():
            return 0
        values = values.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return crc32(values)
