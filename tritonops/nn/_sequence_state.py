"""The state of a `DataSequence`: its cache, counters and perhaps ids, and how torch sees them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor

from tritonops._checkpoint.ranks import is_distributed, is_rank_key, rank_key, rank_to_load
from tritonops._ops.label_cache.state import CLOCK, FILLED
from tritonops._ops.sampling.random import TICK
from tritonops._runtime.atomic import commit
from tritonops._runtime.internals.dispatch import disable_compiler, mark_static
from tritonops._runtime.monitor import Monitor
from tritonops._tensors.checks import checked_tensor
from tritonops._tensors.static import static_copy
from tritonops.nn import _pretrained

_STATE = ("cache", "counts", "occupied", "state")
_TENSORS = (*_STATE, "ids")
_KEYS = (*_TENSORS, "label_start")
_NO_VALUE = torch.zeros((), device="cpu")  # beside the names that `named_buffers` lists


class SequenceState(torch.nn.Module):
    _version = 2  # of the state dict, which torch records in its metadata; 1 never has ids
    _keys_to_ignore_on_load_missing = (r"\.ids$",)  # for transformers

    cache_size: int
    num_labels: int | None
    label_start: int

    # Plain attributes, not buffers: DistributedDataParallel would give all ranks the first's. They
    # have the names of their keys in the state dict, since torch's tools look them up by those.
    cache: Tensor
    counts: Tensor
    occupied: Tensor
    state: Tensor
    ids: Tensor | None

    _eval_clock: Tensor  # is not saved, and starts anew whenever training gives way to `eval()`
    _monitor: Monitor
    _assigned: dict[str, Tensor] | None = None  # so far by `from_pretrained`, while that runs
    _own: dict[str, Any]  # the attributes whose places it has meanwhile

    def __getattr__(self, name: str) -> Any:
        """Torch's tools follow a key such as "rank_1.cache" attribute by attribute."""
        return self if name.startswith("rank_") and is_rank_key(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._assigned is not None and name in _KEYS:
            return self._take_pretrained(self._assigned, name, value)
        if name == "training" and self.training and not value:
            self._eval_clock.zero_()
        if name == "label_start":
            self._set_beside_empty_buffer(name, value)
        else:
            super().__setattr__(name, value)
        if name in ("label_start", "num_labels") and "_monitor" in vars(self):
            self._monitor.describe = self._describer(self.ids is not None)
        return None

    def _set_beside_empty_buffer(self, name: str, value: Any) -> None:
        """`functional_call` swaps in a tensor for each key of the state dict, and refuses to
        replace an int. An empty buffer of that name takes the tensor, and is listed nowhere."""
        vars(self).pop(name, None)
        self.register_buffer(name, None)
        vars(self)[name] = value

    def __getstate__(self) -> dict[str, Any]:
        attributes = super().__getstate__().items()
        return {name: value for name, value in attributes if name != "_monitor"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        tensors = [attributes.pop(name) for name in _STATE]
        if attributes.get("ids") is not None:
            tensors.append(attributes["ids"])
        clock = attributes.pop("_eval_clock", None)
        super().__setstate__(attributes)
        self.label_start = attributes["label_start"]
        with torch.inference_mode(False):
            self._adopt([t.clone() if t.is_inference() else t for t in tensors], clock)

    def _tensors(self) -> tuple[Tensor, ...]:
        ids = () if self.ids is None else (self.ids,)
        return self.cache, self.counts, self.occupied, self.state, *ids

    def _describer(self, has_ids: bool) -> Callable[[int], str]:
        return partial(_describe_bad_row, self.label_start, self.num_labels, has_ids)

    @disable_compiler
    def _adopt(self, tensors: Sequence[Tensor], clock: Tensor | None = None, **others: Any) -> None:
        """Make these the state, in one step. `clock` has values for the `_eval_clock`."""
        state, describe = tensors[3], self._describer(len(tensors) > len(_STATE))
        monitor = vars(self).get("_monitor")
        if not (monitor and monitor.captured and monitor.state is state):
            clock = state.new_zeros(1) if clock is None or clock.is_meta else clock
            others["_eval_clock"] = clock = static_copy(state.device, clock)
            others["_monitor"] = Monitor(state, describe, (*tensors, clock))
        for tensor in tensors:
            mark_static(tensor)
        vars(self).update(zip_longest(_TENSORS, tensors), **others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin treat the state as they treat buffers."""
        self._stop_awaiting()
        cache, *counters = self._tensors()
        with torch.inference_mode(False):
            # Flat, out of reach of `memory_format`; and `.type()` must not make floats of counters.
            cache = fn(cache.flatten()).view(cache.shape).detach()
            # A graph that fills the old cache must not count its items in the new one.
            parted = self._monitor.captured and cache.data_ptr() != self.cache.data_ptr()
            counters = [t.to(cache.device, copy=parted) for t in counters]
        self._adopt([cache, *counters], self._eval_clock)
        return super()._apply(fn, recurse)

    def _named_state(self) -> dict[str, Tensor]:
        """By key. A layer that has had no batch has the same keys on all ranks."""
        if self._assigned is not None:
            return {name: vars(self)[name] for name in _KEYS}
        named = dict(zip(_TENSORS, self._tensors()))
        named["label_start"] = torch.tensor(self.label_start, device="cpu")
        rank = rank_key() if len(self.counts) else ""
        return {f"{rank}.{name}" if rank else name: tensor for name, tensor in named.items()}

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """`set_model_state_dict` adds a wrapper's prefix only to the keys that it finds here.

        It asks each module by itself. `DistributedDataParallel` asks the whole model, and so does
        not come here.
        """
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse and is_distributed():
            yield from (
                (prefix + "." * bool(prefix) + key, _NO_VALUE) for key in self._named_state()
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._monitor.poll()
        for key, tensor in self._named_state().items():
            as_it_is = keep_vars or self._assigned is not None
            destination[prefix + key] = tensor if as_it_is else tensor.detach()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._stop_awaiting()
        self._monitor.check()
        if (version := local_metadata.get("version") or 1) > self._version:
            error_msgs.append(
                f"{prefix}cache is of state version {version}, but this tritonops reads up to "
                f"{self._version}; install a newer one"
            )
            return
        by_rank: dict[str, dict[str, Tensor]] = {}
        for key in filter(lambda key: key.startswith(prefix), state_dict):
            rank, _, name = key.removeprefix(prefix).rpartition(".")
            if name not in _KEYS or (rank and not is_rank_key(rank)):
                unexpected_keys.append(key)
            elif state_dict[key] is not _NO_VALUE:
                by_rank.setdefault(rank, {})[name] = state_dict[key]
        rank = rank_to_load(by_rank)
        saved, prefix = by_rank.get(rank, {}), prefix + rank + "." * bool(rank)
        if missing := [prefix + name for name in _KEYS if name not in saved and name != "ids"]:
            missing_keys += missing
        elif misfit := self._load(
            [checked_tensor(saved[k], prefix + k) for k in _KEYS if k in saved]
        ):
            error_msgs.append(f"{prefix}cache does not fit this DataSequence: {misfit}")

    def _load(self, saved: list[Tensor]) -> str | None:
        """Take the tensors of a state dict, or say why not."""
        tensors, own = _without_spare_labels(saved[:-1], self.num_labels), self._tensors()
        options = self.cache_size, self.num_labels, self.label_start
        if misfit := _find_misfit(tensors, int(saved[-1]), *options):
            return misfit
        restart = (self._eval_clock.zero_,)
        if [(t.shape, t.dtype) for t in own] == [(t.shape, t.dtype) for t in tensors]:
            commit([*((a.copy_, b) for a, b in zip(own, tensors)), restart])
        elif not self._monitor.captured:
            with torch.inference_mode(False):
                tensors = [t.to(self.state.device, copy=True).contiguous() for t in tensors]
            self._adopt(tensors)
        elif not len(tensors[0]):  # of a layer that has had no batch
            emptying = [(self.counts.zero_,), (self.occupied.zero_,)]
            commit([*emptying, (self.state.copy_, tensors[3]), restart])
        else:
            return (
                "a CUDA graph uses this layer's memory, which is for other items or ids; load it "
                "into a new DataSequence, and capture that"
            )
        return None

    def _await_pretrained(self) -> None:
        if _pretrained.is_in_from_pretrained():
            self._own = {name: vars(self)[name] for name in _KEYS}
            for name in _KEYS:
                self._set_beside_empty_buffer(name, _pretrained.placeholder())
            self._assigned = {}

    def _take_pretrained(self, assigned: dict[str, Tensor], name: str, value: Tensor) -> None:
        assigned[name] = value
        if len(assigned) == len(_KEYS):
            self._stop_awaiting()
            if saved := {key: t for key, t in assigned.items() if _pretrained.was_saved(t)}:
                self.load_state_dict(saved)

    def _stop_awaiting(self) -> None:
        if self._assigned is not None:
            for name in _TENSORS:
                delattr(self, name)  # the empty buffer
            vars(self).update(vars(self).pop("_own"), _assigned=None)


def _describe_bad_row(label_start: int, num_labels: int | None, has_ids: bool, record: int) -> str:
    upper = f"to {label_start + num_labels - 1}" if num_labels else "up"
    ids = f", and ids[{record - 1}] must be a whole number too" if has_ids else ""
    return (
        f"labels[{record - 1}] of an earlier batch was skipped; labels must be whole numbers from "
        f"{label_start} {upper}{ids}"
    )


def _without_spare_labels(tensors: list[Tensor], num_labels: int | None) -> list[Tensor]:
    """A cache that grew has room past its labels, which one of a fixed size does not take."""
    _, counts, _, state, *_ = tensors
    if not (num_labels and all(t.dim() for t in tensors)) or counts[num_labels:].any():
        return tensors
    return [t if t is state else t[:num_labels] for t in tensors]


def _find_misfit(
    tensors: list[Tensor],
    saved_start: int,
    cache_size: int,
    num_labels: int | None,
    label_start: int,
) -> str | None:
    """Why a saved state cannot be used by a layer with these options."""
    cache, counts, occupied, state, *ids = tensors
    if any(t.is_meta for t in tensors):
        return "it has meta tensors, which hold no values"
    if saved_start != label_start:
        return f"it has label_start={saved_start}, not {label_start}"
    if cache.dim() < 2 or cache.shape[1] != cache_size:
        return f"it has shape {tuple(cache.shape)}, but cache_size is {cache_size}"
    if len(cache) and num_labels not in (None, len(cache)):
        return f"it has {len(cache)} labels, but num_labels is {num_labels}"
    expected = [((len(cache),), torch.int64)] * 2 + [((4,), torch.int64)]
    if [(t.shape, t.dtype) for t in tensors[1:4]] != expected:
        return "its counters have the wrong shape or dtype"
    if ids and (not len(cache) or (ids[0].shape, ids[0].dtype) != (cache.shape[:2], torch.int64)):
        return "its ids have the wrong shape or dtype"
    listed = occupied[: int(state[FILLED])].sort().values
    in_range = bool(((counts >= 0) & (occupied >= 0) & (occupied < len(cache))).all())
    complete = len(listed) == state[FILLED] and listed.equal(counts.nonzero()[:, 0])
    sound = in_range and complete and state[CLOCK] % TICK == 0
    return None if sound else "its counters are damaged"
