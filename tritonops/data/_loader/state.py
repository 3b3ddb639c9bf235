"""The saved forms of a loader: its `state_dict()` and its pickle."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tritonops._core.checks import read_version, whole_number
from tritonops._ops.sampling.random import resolve_seed
from tritonops.data._loader.batching import Batching, on_other_ranks, recounted
from tritonops.data._loader.checksums import check_setup
from tritonops.data._loader.cursor import Cursor, Mark, OrderSource, SamplerRows, Start
from tritonops.data._loader.epochs import Epochs
from tritonops.data._loader.indices import can_repeat, epoch_of, read_indices
from tritonops.data._loader.ranks import rank_among_several
from tritonops.data._loader.stream_reader import StreamPosition
from tritonops.data._loader.table import Table
from tritonops.data._loader.trainers import TrainerEpoch

STATE_VERSION = 3
# The private attributes that a pickle holds as they are, without their underscore.
PICKLED = (
    *("sampler", "shard", "resident", "made_early", "place"),
    *("seed_is_local", "sampler_epoch", "checksums"),
)
_NOT_PICKLED = {
    *(
        "_table",
        "_cursor",
        "_trainer",
        "_stream_reader",
        "_stream_at",
    ),  # it holds these in plain values
    *("_rank_data", "_is_made", "_accelerated"),
}


class Restored(NamedTuple):
    attributes: dict[str, Any]  # of the loader
    stream: StreamPosition | None  # None if the state is too old to tell


def is_ranks_own(loader: Epochs) -> bool:
    """Whether other processes of the group may have another state."""
    holds_rows = loader._lists_rows and not can_repeat(loader._sampler)
    return rank_among_several() is not None and (loader.world_size == 1 or holds_rows)


def write_state(loader: Epochs, stream: StreamPosition | None) -> dict[str, Any]:
    """`torch.distributed.checkpoint` shapes it in two ways.

    It reads exactly the keys of a fresh state, so they vary neither with the position nor with the
    version. What may be None or has grown is thus a tuple, which it takes for one value. And it
    keeps one rank's value for each key, so a state that is a rank's own is repeated under its name.
    """
    setup, (start, mark, listed, *_) = loader._setup(), loader._cursor
    seed, listed, batching = mark.origin or (loader.seed, listed, None)
    if batching and mark.done >= batching.batches and not loader._shard:
        seed = loader.seed  # one that was set since holds for all that is left
    batch = mark.done
    if batching and not loader._lists_rows:
        if batching[:5] != (now := loader._batching())[:5]:  # options were set since
            batch = recounted(batch, batching, now)
    elif batching and batching[1:3] != (loader.batch_size, loader.drop_last):
        batch = loader._recounted(batch, batching, loader.batch_size)
    is_next = (mark.epoch, batch) == (start.epoch, start.batch)
    following = start.following if is_next or start.over else start.epoch
    state: dict[str, Any] = {
        "version": STATE_VERSION,
        "seed": seed,
        "epoch": mark.epoch,
        "batch": batch,
        "next_epoch": following if stream in (None, (seed, 0)) else (following, *stream),
        "trainer": loader._trainer and tuple(loader._trainer),
        "setup": setup,
    }
    if loader._lists_rows and not can_repeat(loader._sampler):
        rows = listed.rows if listed and listed.epoch == mark.epoch else None
        state["listed"] = None if rows is None else (loader.rank, rows)
    if is_ranks_own(loader):
        state[f"rank_{rank_among_several()}"] = (dict(state),)
    return state


def read_state(loader: Epochs, state: Any) -> Restored:
    """From a state of this version or an older one."""
    if isinstance(state, Mapping) and read_version(state, STATE_VERSION) >= 3:
        own = state.get(f"rank_{rank_among_several() or 0}")
        state = own[0] if own and _is_tuple_or_none(own, 1) else state
    if not (
        isinstance(state, Mapping)
        and state.keys() >= {"seed", "epoch", "batch", "setup"}
        and isinstance(state["setup"], Mapping)
        and _is_tuple_or_none(state.get("trainer"), 2, 3)  # version 2 has a third
        and _is_tuple_or_none(state.get("listed"), 2)
        and state["seed"] is not None
    ):
        raise ValueError("state is not the state_dict() of a DeviceDataLoader")
    version = read_version(state, STATE_VERSION)
    epoch = whole_number("the state's epoch", state["epoch"], 0)
    batch = whole_number("the state's batch", state["batch"], 0)
    following, stream = state.get("next_epoch", epoch + 1), (state["seed"], 0)
    if following is not None and _is_tuple_or_none(following, 3):
        following, stream = following[0], following[1:]
    following = whole_number("the state's next_epoch", following, 0)
    trainer = state.get("trainer")
    if trainer is not None:
        trainer = TrainerEpoch(*(whole_number("the state's trainer", n, 0) for n in trainer[:2]))
    seed, ours, setup, listed = resolve_seed(state["seed"]), loader._setup(), state["setup"], None
    # In version 1, a loader made before the process group took itself for the only rank.
    alone = version == 1 and loader._made_early and setup.get("world_size") == 1
    check_setup(ours | {"world_size": 1} if alone else ours, setup, version >= 3)
    owner, rows = state.get("listed") or (None, None)
    if not loader._lists_rows:
        batching = loader._batching()
        saved = loader._batching_for(0, 1) if alone else batching
        if not alone and setup["world_size"] != loader.world_size:
            saved = saved._replace(batch_size=setup["batch_size"], world_size=setup["world_size"])
            batch = on_other_ranks(
                whole_number("the state's batch", batch, 0, saved.batches), saved, batching
            )
            saved = batching
        if version < 3 and getattr(loader._sampler, "_unpadded", None):  # it left padding out
            saved = loader._sampler._unpadded._batching(saved._replace(starts=None))
        batch = whole_number("the state's batch", batch, 0, saved.batches)
        is_same = not alone and np.array_equal(saved.starts, batching.starts)
        batch = batch if is_same else recounted(batch, saved, batching)
    elif owner == loader.rank:
        listed = SamplerRows(
            epoch, read_indices("the state's rows", rows, len(loader._table), False)
        )
    cursor = Cursor.at(Start(epoch, batch, following, restored=True), listed)
    attributes = {"seed": seed, "_cursor": cursor, "_trainer": trainer}
    attributes["_sampler_epoch"] = epoch_of(loader._sampler)
    return Restored(attributes, StreamPosition.checked(*stream) if version >= 3 else None)


def _is_tuple_or_none(value: Any, *lengths: int) -> bool:
    return value is None or (isinstance(value, (tuple, list)) and len(value) in lengths)


def to_pickle(loader: Epochs, stream: StreamPosition | None) -> dict[str, Any]:
    """Its arguments and position in plain values, so that no private class is named."""
    start, mark, listed, *_ = loader._cursor
    others = {name: x for name, x in vars(loader).items() if name not in _NOT_PICKLED}
    return {
        **{name: others.pop("_" + name) for name in PICKLED},
        "stream": _plain(stream),
        "table": loader._table.arguments(),
        "position": _plain((start, (mark.epoch, mark.done, mark.origin), listed, loader._trainer)),
        "attributes": others,
    }


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def from_pickle(pickled: dict[str, Any]) -> dict[str, Any]:
    """The attributes of the loader."""
    start, (epoch, done, origin), listed, trainer = pickled["position"]
    if origin:
        origin = OrderSource(origin[0], origin[1] and SamplerRows(*origin[1]), Batching(*origin[2]))
    cursor = Cursor(Start(*start[:5]), Mark(epoch, done, origin), listed and SamplerRows(*listed))
    table = Table.of(*pickled["table"])
    return {
        **pickled["attributes"],
        **{"_" + name: pickled[name] for name in PICKLED},
        **({} if pickled["shard"] else {"device": table.upload_to or table.device}),  # as loaded
        **{"_table": table, "_cursor": cursor, "_trainer": trainer},
        "_stream_at": pickled["stream"],
    }
