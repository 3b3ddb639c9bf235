"""The saved forms of a loader: its `state_dict()` and its pickle."""

from collections.abc import Mapping
from typing import Any

from tritonops._core.checks import read_version, whole_number
from tritonops._ops.sampling.random import resolve_seed
from tritonops.data._loader.batching import Batching, recounted
from tritonops.data._loader.cursor import Cursor, Listed, Mark, Origin, Start
from tritonops.data._loader.epochs import Epochs
from tritonops.data._loader.indices import can_repeat, read_indices
from tritonops.data._loader.table import Table
from tritonops.data._loader.trainers import TrainerEpoch

STATE_VERSION = 2
# The private attributes that a pickle holds as they are, without their underscore.
_PICKLED = ("sampler", "shard", "made_early", "place", "seed_is_local", "sampler_epoch")


def write_state(loader: Epochs) -> dict[str, Any]:
    """Its keys never vary, as `torch.distributed.checkpoint` reads only those of a fresh state.

    So whatever may be None is a tuple, which that tool takes for one value.
    """
    setup, (start, mark, listed) = loader._setup(), loader._cursor
    seed, listed, batching = mark.origin or (loader.seed, listed, None)
    batch = mark.done
    if batching and batching[1:3] != (loader.batch_size, loader.drop_last):
        batch = loader._recounted(batch, batching, loader.batch_size)
    is_next = (mark.epoch, batch) == (start.epoch, start.batch)
    state: dict[str, Any] = {
        "version": STATE_VERSION,
        "seed": seed,
        "epoch": mark.epoch,
        "batch": batch,
        "next_epoch": start.following if is_next else start.epoch,
        "trainer": loader._trainer and tuple(loader._trainer),
        "setup": setup,
    }
    if loader._lists_rows and not can_repeat(loader._sampler):
        rows = listed.rows if listed and listed.epoch == mark.epoch else None
        state["listed"] = None if rows is None else (loader.rank, rows)
    return state


def read_state(loader: Epochs, state: Any) -> tuple[int, Cursor, tuple[int, ...] | None]:
    """The seed, cursor and trainer's epoch in a state of this version or an older one."""
    if not (
        isinstance(state, Mapping)
        and state.keys() >= {"seed", "epoch", "batch", "setup"}
        and isinstance(state["setup"], Mapping)
        and _is_tuple_or_none(state.get("trainer"), len(TrainerEpoch._fields))
        and _is_tuple_or_none(state.get("listed"), 2)
        and state["seed"] is not None
    ):
        raise ValueError("state is not the state_dict() of a DeviceDataLoader")
    version = read_version(state, STATE_VERSION)
    epoch = whole_number("the state's epoch", state["epoch"], 0)
    batch = whole_number("the state's batch", state["batch"], 0)
    following = whole_number("the state's next_epoch", state.get("next_epoch", epoch + 1), 0)
    trainer = state.get("trainer")
    if trainer is not None:
        trainer = TrainerEpoch(*(whole_number("the state's trainer", n, 0) for n in trainer))
    seed, ours, setup, listed = resolve_seed(state["seed"]), loader._setup(), state["setup"], None
    # In version 1, a loader made before the process group took itself for the only rank.
    alone = version == 1 and loader._made_early and setup.get("world_size") == 1
    check_setup(ours | {"world_size": 1} if alone else ours, setup)
    owner, rows = state.get("listed") or (None, None)
    if not loader._lists_rows:
        batching = loader._batching()
        saved = loader._batching_for(0, 1) if alone else batching
        batch = whole_number("the state's batch", batch, 0, saved.batches)
        batch = recounted(batch, saved, batching) if alone else batch
    elif owner == loader.rank:
        listed = Listed(epoch, read_indices("the state's rows", rows, len(loader._table)))
    return seed, Cursor.at(Start(epoch, batch, following, restored=True), listed), trainer


def _is_tuple_or_none(value: Any, length: int) -> bool:
    return value is None or (isinstance(value, (tuple, list)) and len(value) == length)


def check_setup(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            early = name == "world_size" and ours[name] == 1
            raise ValueError(
                f"state is from another loader: there {name} is {theirs.get(name, 'absent')}, "
                f"and here {ours.get(name, 'absent')}"
                + "; with several ranks, load it once the process group has started"
                * early
            )


def to_pickle(loader: Epochs) -> dict[str, Any]:
    """Its arguments and position in plain values, so that no private class is named."""
    others, (start, mark, listed) = dict(vars(loader)), loader._cursor
    for name in ("_table", "_cursor", "_trainer", "_share"):
        others.pop(name, None)
    return {
        **{name: others.pop("_" + name) for name in _PICKLED},
        "resident": others.pop("_resident", True),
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
        origin = Origin(origin[0], origin[1] and Listed(*origin[1]), Batching(*origin[2]))
    cursor = Cursor(Start(*start), Mark(epoch, done, origin), listed and Listed(*listed))
    table = Table.of(*pickled["table"])
    return {
        **pickled["attributes"],
        **{"_" + name: pickled[name] for name in _PICKLED},
        **({} if pickled["shard"] else {"device": table.home or table.device}),  # as loaded
        **{"_table": table, "_cursor": cursor, "_trainer": trainer},
        "_resident": pickled.get("resident", True),
    }
