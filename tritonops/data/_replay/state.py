"""A replay buffer's saved state: making it, and checking it before kernels take it as addresses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._checkpoint.ranks import of_one_rank, rank_key
from tritonops._core.checks import check_storage, read_version, whole_number
from tritonops._ops.replay.state import TERMINATED, TOTAL, TRUNCATED, Ledger, frame_slots, sizes_of
from tritonops._ops.sampling import sum_tree
from tritonops._ops.sampling.random import TICK
from tritonops._ops.sampling.sum_tree import Writes
from tritonops._runtime.atomic import commit
from tritonops.data._fields import describe
from tritonops.data._replay import packing
from tritonops.data._replay.storage import Options, Storage, ledger_layouts

# 1 has no "version" or "contents", is never "packed", and has a float64 tree even if empty.
STATE_VERSION = 2
_MOST_PACKED = 0.75  # of the stores' memory; a copy of more would save little, and may not fit

_OPTION_NAMES = {"frames": "frame_stack (1 for share_next_obs, 0 for neither)"}
_NOT_A_STATE = "state is not the state_dict() of a ReplayBuffer"

Contents = dict[str, Any]


def make_state(
    options: Options, rng_state: Tensor, contents: Contents, whole: bool
) -> dict[str, Any]:
    """`rng_state` holds the random generator, and the record of bad values.

    `torch.distributed.checkpoint` loads into a fresh state, which must have the saved keys and
    shapes. It takes a tuple for one value, so all that varies with the steps held is in one.
    """
    own: dict[str, Any] = {"state": rng_state.detach() if whole else rng_state.clone()}
    own |= contents if whole else {"contents": (contents,)}
    header: dict[str, Any] = {"version": STATE_VERSION, "options": options._asdict()}
    return header | ({rank_key(): own} if rank_key() else own)


def contents_of(storage: Storage, options: Options, whole: bool, shared: bool) -> Contents:
    """The steps. If they are `whole` or `shared`, they may be the storage's own tensors."""
    contents: Contents = {"example": storage.example()}
    ledger = Ledger(*(tensor.detach() for tensor in storage.ledger))
    stores = [store.detach() for store in storage.stores]
    if not whole and storage.device.type != "meta":
        packed = packing.pack_ledger(ledger, options.steps)
        rows = packing.store_rows(packed, storage, options.steps, options.frames)
        held = sum(store[0].nbytes * len(each) for store, each in zip(stores, rows))
        if held <= _MOST_PACKED * sum(store.nbytes for store in stores):
            ledger, stores = packed, list(map(_rows_on_host, stores, rows))
            contents["packed"] = True
        elif not shared:
            ledger = Ledger(*map(Tensor.clone, ledger))
            stores = [store.to("cpu", copy=True) for store in stores]
    return contents | {"ring": ledger._asdict(), "stores": stores}


def _rows_on_host(store: Tensor, rows: Tensor) -> Tensor:
    out = store.new_empty(len(rows), *store.shape[1:], device="cpu")
    commit(packing.row_writes(out, torch.arange(len(rows), device="cpu"), store, rows))
    return out


def _has(value: Any, *keys: str) -> bool:
    return isinstance(value, Mapping) and all(key in value for key in keys)


def flattened(state: Any) -> Any:
    """`state` with its contents beside its header, as a whole state has them."""
    match state := of_one_rank(state):
        case {"contents": [{**contents}], **header}:
            return header | contents
        case {"contents": _}:
            raise ValueError(_NOT_A_STATE)
    return state


def read_header(state: Any, options: Options, like: Tensor) -> Tensor:
    """Check what every state has, and return its random generator and faults."""
    if not (_has(state, "options", "state") and _has(state["options"], "steps")):
        raise ValueError(_NOT_A_STATE)
    read_version(state, STATE_VERSION)
    for name, ours in options._asdict().items():
        if name != "steps" and (theirs := state["options"].get(name)) != ours:
            raise ValueError(
                f"state is from another buffer: there {_OPTION_NAMES.get(name, name)} is {theirs}, "
                f"and here {ours}"
            )
    if (steps := whole_number("the state's steps", state["options"]["steps"], 1)) > options.steps:
        raise ValueError(
            f"state is from a larger buffer: there capacity // num_envs is {steps}, and here "
            f"{options.steps}; give this one a capacity of {steps * options.num_envs} or more"
        )
    if state.keys() & {"ring", "stores", "example"} and not (
        _has(state.get("ring"), *Ledger._fields)
        and isinstance(state["ring"]["cursors"], Tensor)
        and _has(state.get("example"), "obs", "action")  # some tools drop an empty "extras"
        and isinstance(state.get("stores"), (list, tuple))
    ):
        raise ValueError(_NOT_A_STATE)
    rng_state = _alike("state", state["state"], like, len(like))
    if int(rng_state[1]) % TICK:
        raise ValueError("the state's random clock is damaged")
    return rng_state


def restoring(state: Any, storage: Storage, options: Options) -> Writes:
    """The writes that give `storage` the saved steps. All is checked, so none of them can fail."""
    if len(state["stores"]) != len(storage.stores):
        raise ValueError(
            f"state has {len(state['stores'])} stores, but its example needs {len(storage.stores)}"
        )
    theirs, ours = options._replace(steps=int(state["options"]["steps"])), Ledger(*storage.ledger)
    is_packed, frames = bool(state.get("packed")), options.frames
    if is_packed:
        packed = _read_packed_ledger(state["ring"], ours, theirs)
    else:
        lengths = [layout.shape[0] for layout in ledger_layouts(theirs, storage.device)]
        ledger = Ledger(*_read_ledger(state["ring"], ours, lengths))
        _check_ledger(ledger, frames)
        stores = _read_stores(state, storage, [x.shape[0] for x in storage.store_layouts(theirs)])
        if theirs == options:
            return [(own.copy_, saved) for own, saved in zip(storage.tensors, [*ledger, *stores])]
        packed = packing.pack_ledger(ledger, theirs.steps)
    packed = Ledger(*(part.to(storage.device) for part in packed))
    rows = packing.store_rows(packed, storage, theirs.steps, frames)
    if is_packed:
        stores = _read_stores(state, storage, list(map(len, rows)))
        rows = [torch.arange(len(store), device=store.device) for store in stores]
    if frames and theirs != options:
        packed = packing.from_first_slot(packed)
    ledger = packing.unpack_ledger(packed, ours, options.steps)
    _check_ledger(ledger, frames)
    writes: Writes = [(own.copy_, saved) for own, saved in zip(ours, ledger)]
    places = packing.store_rows(packed, storage, options.steps, frames)
    for move in zip(storage.stores, places, stores, rows):
        writes += packing.row_writes(*move)
    return writes


def _read_ledger(saved: Any, ours: Ledger[Tensor], lengths: Sequence[int]) -> list[Tensor]:
    parts = zip(Ledger._fields, ours, lengths)
    return [_alike(name, saved[name], like, length) for name, like, length in parts]


def _read_packed_ledger(saved: Any, ours: Ledger[Tensor], theirs: Options) -> Ledger[Tensor]:
    """Checked as far as is needed to unpack it."""
    cursors = _alike("cursors", saved["cursors"], ours.cursors, len(ours.cursors))
    _check_cursors(cursors, theirs.steps)
    held = int(cursors[TOTAL, -1])
    starts, leaves = held if theirs.frames else 0, held + 1 if len(ours.tree) else 0
    packed = Ledger(*_read_ledger(saved, ours, [len(cursors), held, held, starts, leaves]))
    if theirs.frames:
        first, end = packing.frames_held(packed)
        if ((first < 0) | (end - first > frame_slots(theirs.steps, theirs.frames))).any():
            raise _damaged("starts of observations")
    return packed


def _read_stores(state: Any, storage: Storage, lengths: Sequence[int]) -> list[Tensor]:
    shared = storage.observations if storage.stacks else 0
    for name, saved, own in zip(storage.names[:shared], state["stores"], storage.stores):
        if isinstance(saved, Tensor) and saved.shape[1:] != own.shape[1:]:
            raise ValueError(
                f"state is from a buffer with another frame_stack: there a frame of {name} has "
                f"shape {tuple(saved.shape[1:])}, and here {tuple(own.shape[1:])}"
            )
    stores = enumerate(zip(state["stores"], storage.stores, lengths))
    return [_alike(f"stores[{i}]", *store) for i, store in stores]


def _alike(name: str, saved: Any, like: Tensor, length: int) -> Tensor:
    """`saved`, if it is `length` rows like those of `like`, in a form that is safe to copy."""
    wanted = like.new_empty(length, *like.shape[1:], device="meta")
    if not isinstance(saved, Tensor):
        raise ValueError(f"the state's {name} is a {type(saved).__name__}, not {describe(wanted)}")
    if saved.shape == wanted.shape and not wanted.numel():
        return like.new_empty(wanted.shape)
    if describe(saved) != describe(wanted):
        raise ValueError(f"the state's {name} is {describe(saved)}, not {describe(wanted)}")
    if saved.is_meta or saved.layout != torch.strided:
        raise ValueError(f"the state's {name} is a meta or sparse tensor; give its values")
    check_storage(f"the state's {name}", saved)
    return saved.detach().contiguous()


def _damaged(part: str) -> ValueError:
    return ValueError(f"the state's {part} are damaged")


def _check_cursors(cursors: Tensor, steps: int) -> None:
    added, oldest, _, running, total = cursors
    held = added - oldest
    if not (
        ((cursors >= 0) & (cursors < 2**61 // len(added))).all()
        and ((held <= steps) & (held >= 0) & (running <= held.sign())).all()
        and held.cumsum(0).equal(total)
    ):
        raise _damaged("cursors")


def _check_ledger(ledger: Ledger[Tensor], frames: int) -> None:
    cursors, _, flags, starts, tree = ledger
    envs, steps, _, slots, _, levels = sizes_of(ledger, frames)
    _check_cursors(cursors, steps)
    added, oldest, frame, _, _ = cursors
    held = added - oldest
    if flags.max() > TERMINATED | TRUNCATED:
        raise _damaged("flags")
    if not (frames or len(tree)):
        return
    age = (added - 1 - torch.arange(steps, device=added.device)[:, None]) % steps  # of each row
    if frames:
        starts = starts.view(steps, envs)
        newest = starts.gather(0, (added[None] - 1) % steps)[0]
        inside = (starts >= (frame - slots).clamp(min=0)) & (starts < frame - frames)
        if not (
            ((inside & (starts % slots + frames < slots)) | (age >= held)).all()
            and frame.equal(torch.where(held > 0, newest + frames + 1, 0))
        ):
            raise _damaged("starts of observations")
    if len(tree):
        leaves, padding = tree[: levels[1]].tensor_split([steps * envs])
        only_held = (leaves.view(steps, envs) > 0).equal(age < held) and not padding.any()
        if not (only_held and sum_tree.is_sound(tree, levels) and 0 < tree[-1] < 1e200):
            raise _damaged("priorities")
