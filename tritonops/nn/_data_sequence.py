"""`DataSequence`: pairs, triplets and longer tuples from a labelled batch."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tritonops._core.checks import warn_of_no_effect, whole_number
from tritonops._core.dtypes import element
from tritonops._core.host import as_tensor
from tritonops._core.memory import allocating
from tritonops._ops.label_cache.on_cpu import checked_ids, highest_label
from tritonops._ops.label_cache.op import data_sequence, data_sequence_with_ids
from tritonops._ops.label_cache.reference import whole_labels
from tritonops._ops.label_cache.state import BAD_ROW, FILLED, LABEL_LIMIT, MAX_NEGATIVES
from tritonops._ops.read.gather import gather_rows
from tritonops._ops.sampling.random import resolve_seed
from tritonops._runtime.atomic import commit
from tritonops._runtime.backend import on_host
from tritonops._runtime.internals import disable_compiler, mark_static
from tritonops._runtime.prepared import MISS, PreparedCalls
from tritonops._runtime.upload import upload
from tritonops._tensors.checks import checked_tensor
from tritonops.nn._sequence_state import find_misfit, without_spare_labels

_STATE = ("cache", "counts", "occupied", "state")  # and after them "ids", if the items have any
# Growing by a share keeps the total copying linear, and a small one wastes little memory.
_GROWTH = 1.25


class Sequences(NamedTuple):
    """What `DataSequence` returns for N rows.

    Args:
        data: `(2 + k, N, ...)`. Slot 0 is the batch itself.
        labels: `(N, 2 + k)` int64, the true label of each slot. None with `output_labels=False`.
        valid: `(N,)` bool. Where it is false, a slot without a partner repeats the anchor.

    Example:
        >>> data, labels, valid = tritonops.nn.DataSequence(1)(torch.ones(3, 5), [0, 1, 1])
        >>> data.shape, valid
        (torch.Size([3, 3, 5]), tensor([False,  True,  True]))
    """

    data: Tensor
    labels: Tensor | None
    valid: Tensor


def _prepared_calls() -> dict[str, PreparedCalls]:
    return {
        "_calls": data_sequence.prepared(),
        "_calls_with_ids": data_sequence_with_ids.prepared(),
    }


def _dense(value: Any, name: str) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is {tensor.layout}; give a dense tensor")
    return tensor.detach() if tensor.requires_grad else tensor


def _one_for_each_row(value: Any, name: str, data: Tensor) -> Tensor:
    tensor = _dense(value, name)
    return tensor.reshape(-1) if tensor.dim() != 1 and tensor.numel() == data.shape[0] else tensor


def _readable(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and on_host(tensor.device)


class DataSequence(torch.nn.Module):
    """Gives each row of a labelled batch partners from a cache of recent rows.

    In training mode each call first puts the batch in the cache. A call happens wholly or not at
    all, whatever interrupts it.

    Args:
        k: From 1 up, slot 1 is a positive and the `k` slots after it are negatives. 0 makes pairs.
        cache_size: Items kept for each label.
        num_labels: With a number, no call waits for the GPU. With None each call waits once, and
            the cache grows as higher labels come.
        label_start: The lowest label.
        balance_matches: Whether a pair is a positive in even rows and a negative in odd ones, which
            is the default for `k=0`, or always a negative.
        output_labels: Whether to return the label of each slot.
        seed: Fixes the draws. None takes one from torch's default generator.

    Example:
        >>> layer = tritonops.nn.DataSequence(k=1, num_labels=2)
        >>> out = layer(torch.tensor([10, 20, 30]), torch.tensor([0, 1, 0]))
        >>> out.data[:, 0]  # the first row, its positive and its negative
        tensor([10, 30, 20])
    """

    _version = 2  # of the state dict, which torch records in its metadata; 1 never has ids

    # Plain attributes, not buffers: DistributedDataParallel would give all ranks the first's. They
    # have the names of their keys in the state dict, since torch's tools look them up by those.
    cache: Tensor
    counts: Tensor
    occupied: Tensor
    state: Tensor
    ids: Tensor | None

    _calls: PreparedCalls
    _calls_with_ids: PreparedCalls

    def __init__(
        self,
        k: int = 0,
        cache_size: int = 256,
        *,
        num_labels: int | None = None,
        label_start: int = 0,
        balance_matches: bool | None = None,
        output_labels: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.k = whole_number("k", k, 0, MAX_NEGATIVES)
        self.cache_size = whole_number("cache_size", cache_size, 1, 2**31 - 1)
        if num_labels is not None:
            num_labels = whole_number("num_labels", num_labels, 1, 2**31 - 1)
        self.num_labels = num_labels
        self.label_start = whole_number("label_start", label_start, -(2**61), 2**61)
        if balance_matches and self.k:
            raise ValueError(f"balance_matches=True makes pairs, so it needs k=0, but k is {k}")
        self.balance_matches = self.k == 0 if balance_matches is None else bool(balance_matches)
        self.output_labels = output_labels
        self._follows_data = True  # a layer that was not moved goes to its first batch's device
        vars(self).update(_prepared_calls())
        with torch.inference_mode(False):
            cache = torch.empty(0, self.cache_size, dtype=torch.float32, device="cpu")
            state = torch.tensor([resolve_seed(seed), 0, 0, 0], device="cpu")
            self._adopt([cache, state.new_empty(0), state.new_empty(0), state])

    def forward(self, data: Any, labels: Any, ids: Any = None) -> Sequences:
        """Draw partners for a batch, which in training mode is first put in the cache.

        Args:
            data: `(N, ...)` of any dtype. The first batch fixes the item's shape and dtype.
            labels: N whole numbers from `label_start` up, in any real dtype.
            ids: N whole numbers that name the items, such as their rows in the data set. A label
                then holds each id once, with its latest data, and a positive never has the anchor's
                id. Give them on every call or on none, and for up to 65,536 rows at a time.

        Returns:
            `Sequences`, which never require grad.

        Example:
            >>> tritonops.nn.DataSequence(k=2)(torch.ones(4, 8), [0, 0, 1, 1]).labels[0]
            tensor([0, 0, 1, 1])
        """
        outs = MISS
        if self.num_labels is not None and not self._follows_data:
            if ids is None and self.ids is None:
                outs = self._calls.attempt(
                    self.cache, self.counts, self.occupied, self.state, data, labels,
                    self.training, self.label_start, self.k, self.balance_matches,
                )  # fmt: skip
            else:
                outs = self._calls_with_ids.attempt(
                    self.cache, self.counts, self.occupied, self.state, data, labels, self.ids, ids,
                    self.training, self.label_start, self.k, self.balance_matches,
                )  # fmt: skip
        if outs is MISS:
            outs = self._checked_call(data, labels, ids)
        return Sequences._make(outs if self.output_labels else (outs[0], None, outs[2]))

    def cached(self, label: int) -> Tensor:
        """The items that the cache holds for one label. Waits for the GPU.

        Args:
            label: A label, as the batches have it.

        Returns:
            A copy of its items, newest first.

        Example:
            >>> layer = tritonops.nn.DataSequence()
            >>> _ = layer(torch.tensor([10, 20, 30]), [0, 1, 0])
            >>> layer.cached(0)
            tensor([10, 30])
        """
        last = LABEL_LIMIT if self.num_labels is None else self.label_start + self.num_labels - 1
        label = whole_number("label", label, self.label_start, last) - self.label_start
        if label >= len(self.counts):
            return self.cache.new_empty(0, *self.cache.shape[2:])
        count = int(self.counts[label])
        tickets = count - 1 - torch.arange(min(count, self.cache_size), device=self.cache.device)
        return gather_rows([self.cache[label]], tickets % self.cache_size)[0]

    def reset(self) -> None:
        """Empty the cache, in place. The random stream goes on.

        Example:
            >>> layer = tritonops.nn.DataSequence()
            >>> _ = layer(torch.tensor([10, 20]), [0, 1])
            >>> layer.reset()
            >>> len(layer.cached(0))
            0
        """
        commit([(t.zero_,) for t in (self.counts, self.occupied, self.state[FILLED:])])

    def check(self) -> None:
        """Raise `ValueError` if the GPU has skipped a bad label or id since the last check. Waits.

        Example:
            >>> tritonops.nn.DataSequence(num_labels=10).check()
        """
        row = int(self.state[BAD_ROW]) - 1
        if row >= 0:
            upper = f"to {self.label_start + self.num_labels - 1}" if self.num_labels else "up"
            self.state[BAD_ROW:].zero_()
            ids = "" if self.ids is None else f", and ids[{row}] must be a whole number too"
            raise ValueError(
                f"labels[{row}] of an earlier batch was skipped; labels must be whole numbers from "
                f"{self.label_start} {upper}{ids}"
            )

    def extra_repr(self) -> str:
        return f"k={self.k}, cache_size={self.cache_size}, num_labels={self.num_labels}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "cache_size" and "cache" in vars(self):
            return None if value == self.cache_size else warn_of_no_effect(self, name)
        if name != "label_start":
            return super().__setattr__(name, value)
        # `functional_call` swaps in a tensor for each key of the state dict, and refuses to replace
        # an int. An empty buffer of that name takes the tensor, and is listed nowhere.
        vars(self).pop(name, None)
        self.register_buffer(name, None)
        vars(self)[name] = value

    def __getstate__(self) -> dict[str, Any]:
        attributes = super().__getstate__().items()
        return {name: value for name, value in attributes if not isinstance(value, PreparedCalls)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = attributes | _prepared_calls()
        # Release 0.1.0 had these under names with an underscore.
        tensors = [attributes.pop(name if name in attributes else "_" + name) for name in _STATE]
        if attributes.get("ids") is not None:
            tensors.append(attributes["ids"])
        super().__setstate__(attributes)
        self.label_start = attributes["label_start"]
        with torch.inference_mode(False):
            self._adopt([t.clone() if t.is_inference() else t for t in tensors])

    def _tensors(self) -> tuple[Tensor, ...]:
        ids = () if self.ids is None else (self.ids,)
        return self.cache, self.counts, self.occupied, self.state, *ids

    @disable_compiler
    def _adopt(self, tensors: Sequence[Tensor], **others: Any) -> None:
        """Make these the state, in one step."""
        for tensor in tensors:
            mark_static(tensor)
        vars(self).update(zip_longest((*_STATE, "ids"), tensors), **others)

    def _checked_call(self, data: Any, labels: Any, ids: Any) -> Any:
        if (ids is None) != (self.ids is None) and self.counts.shape[0]:
            this, earlier = ("no ids", "had them") if ids is None else ("ids", "had none")
            raise ValueError(
                f"this call has {this}, but the batches that made the cache {earlier}; give ids on "
                "every call or on none, or make a new DataSequence"
            )
        data = _dense(data, "data")
        if data.dim() == 0:
            raise ValueError("data is 0-dimensional; give a batch of shape (N, ...)")
        labels = _one_for_each_row(labels, "labels", data)
        ids = None if ids is None else _one_for_each_row(ids, "ids", data)
        grown = None
        if self.num_labels is None or self._follows_data or not self.counts.shape[0]:
            grown = self._with_room(data, labels, ids is not None)
        tensors = grown or self._tensors()
        if labels.is_cpu and not data.is_cpu:
            if _readable(labels):
                highest_label(labels, self.label_start, tensors[1].shape[0])
            labels = upload(labels, data.device, "labels")
        if ids is not None and ids.is_cpu and not data.is_cpu:
            if _readable(ids):
                checked_ids(ids)
            ids = upload(ids, data.device, "ids")
        options = bool(self.training), self.label_start, self.k, self.balance_matches
        if ids is None:
            outs = self._calls.call(*tensors, data, labels, *options)
        else:
            outs = self._calls_with_ids.call(*tensors[:4], data, labels, tensors[4], ids, *options)
        if grown or self._follows_data:  # only now, so that a refused batch leaves no trace
            self._adopt(tensors, _follows_data=False)
        return outs

    @disable_compiler
    def _with_room(self, data: Tensor, labels: Tensor, has_ids: bool) -> tuple[Tensor, ...] | None:
        """A larger or moved copy of the state, if this batch needs one."""
        element(data.dtype, "the dtype of data")
        if labels.is_complex():
            raise TypeError(f"labels is {labels.dtype}; give whole numbers in a real dtype")
        held = self.counts.shape[0]
        wanted = self._labels_wanted(labels, held)
        device = data.device if self._follows_data and self.state.is_cpu else self.state.device
        if wanted == held and device == self.state.device:
            return None
        like = self.cache[0] if held else data
        shape = (wanted, self.cache_size, *like.shape[1:])
        what = f"a cache of {wanted:,} labels x {self.cache_size:,} items of {shape[2:]}"
        size = prod(shape) * like.dtype.itemsize + wanted * (16 + 8 * self.cache_size * has_ids)
        advice = "lower cache_size, or number the labels densely from label_start"
        with allocating(what, size, device, advice), torch.inference_mode(False):
            cache = like.new_zeros(shape, device=device)
            counts, occupied = (cache.new_zeros(wanted, dtype=torch.int64) for _ in range(2))
            state = self.state.to(device, copy=True)
            ids = [counts.new_zeros(shape[:2])] if has_ids else []
        if held:
            cache[:held], counts[:held], occupied[:held] = self.cache, self.counts, self.occupied
            if self.ids is not None:
                ids[0][:held] = self.ids
        return cache, counts, occupied, state, *ids

    def _labels_wanted(self, labels: Tensor, held: int) -> int:
        """How many labels the cache needs room for. Bad labels on the CPU raise."""
        highest = 0
        if on_host(labels.device):
            highest = highest_label(labels, self.label_start, self.num_labels)
        elif self.num_labels is None:
            whole, good = whole_labels(labels.cpu().flatten(), self.label_start, LABEL_LIMIT)
            highest = int(whole[good].max()) - self.label_start if good.any() else 0
        return self.num_labels or (
            held if highest < held else max(highest + 1, int(held * _GROWTH))
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin treat the state as they treat buffers."""
        cache, *counters = self._tensors()
        with torch.inference_mode(False):
            # Flat, out of reach of `memory_format`; and `.type()` must not make floats of counters.
            cache = fn(cache.flatten()).view(cache.shape).detach()
            counters = [t.to(cache.device) for t in counters]
        self._adopt([cache, *counters])
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in zip((*_STATE, "ids"), self._tensors()):
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        destination[prefix + "label_start"] = torch.tensor(self.label_start, device="cpu")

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
        if (version := local_metadata.get("version") or 1) > self._version:
            error_msgs.append(
                f"{prefix}cache is of state version {version}, but this tritonops reads up to "
                f"{self._version}; install a newer one"
            )
            return
        ids = ["ids"] if prefix + "ids" in state_dict else []
        keys = [prefix + name for name in (*_STATE, *ids, "label_start")]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if missing := [key for key in keys if key not in state_dict]:
            missing_keys += missing
            return
        *tensors, label_start = (checked_tensor(state_dict[key], key) for key in keys)
        tensors, own = without_spare_labels(tensors, self.num_labels), self._tensors()
        options = self.cache_size, self.num_labels, self.label_start
        if misfit := find_misfit(tensors, int(label_start), *options):
            error_msgs.append(f"{prefix}cache does not fit this DataSequence: {misfit}")
        elif [(t.shape, t.dtype) for t in own] == [(t.shape, t.dtype) for t in tensors]:
            commit([(a.copy_, b) for a, b in zip(own, tensors)])  # a graph may hold them
        else:
            with torch.inference_mode(False):
                tensors = [t.to(self.state.device, copy=True).contiguous() for t in tensors]
            self._adopt(tensors)
