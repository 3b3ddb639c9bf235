"""What a loader's streams share: one position on the device, and the call that reads from there."""

from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._ops.read.stream import NEXT_BATCH
from tritonops._ops.sampling.random import TICK, resolve_seed, stream_key
from tritonops._ops.sampling.stream import StreamOrder
from tritonops._runtime.graphs import GraphMemory, keep_for_graph
from tritonops._runtime.internals.dispatch import mark_static
from tritonops._tensors.static import static_copy
from tritonops.data._loader.epochs import Epochs

_NO_EPOCH = -(2**62)  # keeps a stream's keys apart from those of the loader's epochs


class StreamPosition(NamedTuple):
    seed: int
    step: int

    @staticmethod
    def checked(seed: Any, step: Any) -> "StreamPosition":
        step = whole_number("the state's step", step, 0, 2**63 // TICK - 1)
        return StreamPosition(resolve_seed(seed), step)


class _Options(NamedTuple):
    """Those of a loader that can change, and that a captured graph has built in."""

    batch_size: int
    shuffle: bool
    transform: Any
    rank: int
    world_size: int
    seed: int | None  # if it splits the rows over the ranks


class StreamReader:
    """Its loader holds it, and not the reverse. `rng_state` and `step` only change in place."""

    options: _Options
    seed: int
    table: Any
    transform: Any
    order: tuple[Any, ...]
    read: Any
    on_gpu: bool

    def __init__(self, loader: Epochs, position: StreamPosition | None) -> None:
        seed = loader._agreed_seed()
        vars(self).update(_prepared(loader))
        self.seed, step = position or (seed, 0)
        rng_state = _rng_state_at(loader, StreamPosition(self.seed, step))
        self.rng_state = static_copy(self.table.device, rng_state)
        self.step = static_copy(self.table.device, torch.tensor(step, device="cpu"))
        self._graphs = WeakSet[GraphMemory]()

    def position(self) -> StreamPosition:
        """Synchronises with the GPU."""
        return StreamPosition(self.seed, int(self.rng_state[1]) // TICK)

    def keep_for_graph(self, statistics: Any) -> None:
        used = GraphMemory(
            self.table, self.transform, self.order, self.rng_state, self.step, statistics
        )
        keep_for_graph(used)
        self._graphs.add(used)

    def following(self, loader: Epochs, position: StreamPosition | None) -> list[tuple[Any, ...]]:
        """The writes that give it the options of `loader`, and `position` if there is one."""
        old, new, changes = self.options, _options(loader), {}
        if changed := [name for name, a, b in zip(old._fields, old, new) if a is not b and a != b]:
            if self._graphs:
                raise RuntimeError(
                    f"{changed[0]} cannot change, since a CUDA graph has captured the loader's "
                    "stream; drop the graph, or change a copy.copy(loader) and capture its stream"
                )
            changes = _prepared(loader)
            if position is None and changed != ["transform"]:
                seed, step = self.position()
                rows = step * old.batch_size * old.world_size
                position = StreamPosition(seed, rows // (new.batch_size * new.world_size))
        if position is None:
            return [(vars(self).update, changes)]
        if new.seed is not None:
            position = position._replace(seed=new.seed)
        return [
            (self.rng_state.copy_, _rng_state_at(loader, position).to(self.rng_state.device)),
            (self.step.fill_, position.step),
            (vars(self).update, changes | {"seed": position.seed}),
        ]


def _options(loader: Epochs) -> _Options:
    split_by = loader.seed if loader._shard and loader.world_size > 1 else None
    place = loader.rank, loader.world_size
    return _Options(loader.batch_size, loader.shuffle, loader.transform, *place, split_by)


def _rng_state_at(loader: Epochs, position: StreamPosition) -> Tensor:
    root, rank = stream_key(position.seed, _NO_EPOCH), loader.rank
    own_rows = loader._shard and loader._sampler is None
    rows_key = stream_key(root, -1 - rank * own_rows)
    return torch.tensor([stream_key(root, rank), position.step * TICK, rows_key], device="cpu")


def _prepared(loader: Epochs) -> dict[str, Any]:
    """The attributes of a `StreamReader` that follow from the loader's options."""
    sampler = loader._sampler
    if sampler is not None and not hasattr(sampler, "_way"):
        raise ValueError(
            f"sampler is a {type(sampler).__name__}, which runs on the host; stream() needs "
            "shuffle, or a UniformSampler, WeightedSampler, MixtureSampler or LabelSampler"
        )
    for name, field in zip(loader._table.data.names, loader._table.fields):
        if field.measures:
            raise ValueError(
                f"{name} has batches of differing shapes, which the host must know; stream() "
                "needs ragged=Pad(length=...)"
            )
    batching, rank_data = loader._batching(), loader._own_rank_data()
    table = rank_data.table
    if table.upload_to:
        raise ValueError(
            "stream() needs all data on the device, so it excludes resident=False, and on the "
            "CPU a Concat"
        )
    for statistic in table.statistics or ():
        if statistic.device != table.device:
            raise ValueError(
                f"a Convert's mean or std is on {statistic.device}, where stream() cannot read "
                f"it; move it to {table.device}, or give numbers"
            )
    # A rank that has its own rows passes over all of them.
    own_rows = rank_data.part is not None and sampler is None
    place = (0, 1) if own_rows else (batching.rank, batching.world_size)
    way = "shuffled" if loader.shuffle else "in order" if sampler is None else sampler._way
    bounds, members, *_ = *rank_data.sampler_tables, None, None
    tables, sizes = (bounds, members, table.indices), (len(table), loader.batch_size)
    for tensor in (*table.tensors, *tables):
        if tensor is not None:  # or mode="reduce-overhead" would copy it before each replay
            mark_static(tensor)
    return {
        "options": _options(loader),
        "table": table,
        "transform": loader.transform,
        "order": tuple(StreamOrder(*tables, *sizes, way, getattr(sampler, "per_label", 1), *place)),
        "read": NEXT_BATCH.prepared().call,
        "on_gpu": table.device.type == "cuda",
    }
