"""`Stream`: a loader's batches without end, from a position that lies on the device."""

import copy
from collections.abc import Mapping
from operator import methodcaller
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritonops._core.checks import read_version, whole_number
from tritonops._ops.images.recipe import statistics_on
from tritonops._ops.read.stream import NEXT_BATCH
from tritonops._ops.sampling.random import TICK, resolve_seed, stream_key
from tritonops._ops.sampling.stream import Walk
from tritonops._runtime.atomic import commit
from tritonops._runtime.internals import mark_static
from tritonops._tensors.lasting import lasting_copy
from tritonops.data._loader.epochs import Epochs
from tritonops.data._loader.iterator import transformed
from tritonops.data._loader.state import check_setup

STATE_VERSION = 1
_NO_EPOCH = -(2**62)  # keeps a stream's keys apart from those of the loader's epochs


class Stream:
    """What `DeviceDataLoader.stream()` gives: endless batches, to be compiled or captured.

    Args:
        loader: Gives the data, and the options as they are now.

    Example:
        >>> batches = tritonops.data.DeviceDataLoader(torch.arange(5), 3).stream()
        >>> next(batches), next(batches), batches.step
        (tensor([0, 1, 2]), tensor([3, 4, 0]), tensor(2))
    """

    def __init__(self, loader: Epochs) -> None:
        sampler, self._seed = loader._sampler, loader._agreed_seed()
        if sampler is not None and not hasattr(sampler, "_way"):
            raise ValueError(
                f"sampler is a {type(sampler).__name__}, which runs on the host; stream() needs "
                "shuffle, or a UniformSampler, WeightedSampler or LabelSampler"
            )
        for name, field in zip(loader._table.data.names, loader._table.fields):
            if field.measures:
                raise ValueError(
                    f"{name} has batches of differing shapes, which the host must know; stream() "
                    "needs ragged=Pad(length=...)"
                )
        batching, share = loader._batching(), loader._own_share()
        if share.table.home:
            raise ValueError(
                "stream() needs all data on the device, so it excludes resident=False, and on the "
                "CPU a Concat"
            )
        self._loader, self._table, self._transform = (
            copy.copy(loader),
            share.table,
            loader.transform,
        )
        for statistic in share.table.statistics or ():
            if statistic.device != share.table.device:
                raise ValueError(
                    f"a Convert's mean or std is on {statistic.device}, where stream() cannot read "
                    f"it; move it to {share.table.device}, or give numbers"
                )
        self._rank, self._sharded = batching.rank, share.part is not None
        # A rank that has its own rows passes over all of them.
        place = (0, 1) if self._sharded and sampler is None else (self._rank, batching.world_size)
        way = "shuffled" if loader.shuffle else "in order" if sampler is None else sampler._way
        bounds, members, *_ = *share.sampler_tables, None, None
        tables, sizes = (
            (bounds, members, share.table.indices),
            (len(share.table), loader.batch_size),
        )
        self._walk = tuple(Walk(*tables, *sizes, way, getattr(sampler, "per_label", 1), *place))
        self._words = lasting_copy(share.table.device, self._words_at(self._seed, 0))
        self._step = lasting_copy(share.table.device, torch.tensor(0, device="cpu"))
        for tensor in (*share.table.tensors, *tables):
            if tensor is not None:  # or mode="reduce-overhead" would copy it before each replay
                mark_static(tensor)
        self._next = NEXT_BATCH.prepared().call

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        table, transform = self._table, self._transform
        means = table.statistics and statistics_on(table.device, table.statistics)
        outs = self._next(
            table.tensors, table.text, means, table.kinds, self._words, self._step, *self._walk
        )
        batch = table.nest(outs) if is_dynamo_compiling() else table.build(outs)
        return transformed(transform, batch) if transform else batch

    @property
    def step(self) -> Tensor:
        """The count of batches given, as a 0-d int64 tensor on the device. It changes in place."""
        return self._step

    def state_dict(self) -> dict[str, Any]:
        """The position, which is the same on every rank. Waits for the GPU.

        Returns:
            A small dict of plain values, for `load_state_dict`.
        """
        step, setup = int(self._words[1]) // TICK, self._setup()
        return {"version": STATE_VERSION, "seed": self._seed, "step": step, "setup": setup}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to the saved position. It writes in place, so a captured graph goes on from there.

        Args:
            state: From a stream with the same fields, `batch_size`, `shuffle`, `world_size`,
                `sampler` and `shard`. Its seed replaces this one's, but with `shard` must equal it.
        """
        if not (
            isinstance(state, Mapping)
            and state.keys() >= {"seed", "step", "setup"}
            and isinstance(state["setup"], Mapping)
            and state["seed"] is not None
        ):
            raise ValueError("state is not the state_dict() of a loader's stream()")
        read_version(state, STATE_VERSION)
        check_setup(self._setup(), state["setup"])
        step = whole_number("the state's step", state["step"], 0, 2**63 // TICK - 1)
        seed = resolve_seed(state["seed"])
        if self._sharded and seed != self._seed:
            raise ValueError(
                f"the state's seed is {seed}, but the rows were split by the seed {self._seed}; "
                "give the loader that of the state"
            )
        words = self._words_at(seed, step).to(self._words.device)
        writes = (self._words.copy_, words), (self._step.fill_, step)
        commit([*writes, (vars(self).update, {"_seed": seed})])

    def __reduce__(self) -> tuple[Any, ...]:
        return methodcaller("stream"), (self._loader,), self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def _words_at(self, seed: int, step: int) -> Tensor:
        root = stream_key(seed, _NO_EPOCH)
        own_rows = self._sharded and self._loader._sampler is None
        rows_key = stream_key(root, -1 - self._rank * own_rows)
        return torch.tensor([stream_key(root, self._rank), step * TICK, rows_key], device="cpu")

    def _setup(self) -> dict[str, Any]:
        return {name: x for name, x in self._loader._setup().items() if name != "drop_last"}
