"""`DataSequence`: pairs, triplets and longer tuples from a labelled batch."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._core.columns import column_names, is_series
from tritonops._core.dtypes import element
from tritonops._core.host import as_tensor, in_order
from tritonops._core.memory import allocating
from tritonops._ops.label_cache.on_cpu import checked_ids, highest_label
from tritonops._ops.label_cache.op import data_sequence, data_sequence_with_ids
from tritonops._ops.label_cache.state import FILLED, LABEL_LIMIT, MAX_NEGATIVES
from tritonops._ops.read.gather import gather_rows
from tritonops._ops.sampling.random import resolve_seed
from tritonops._runtime.atomic import commit
from tritonops._runtime.backend import on_host
from tritonops._runtime.executor import MISS, Calls
from tritonops._runtime.internals.dispatch import disable_compiler
from tritonops._runtime.upload import upload
from tritonops.nn._sequence_state import SequenceState

_BOUNDS = {
    "k": (0, MAX_NEGATIVES),
    "cache_size": (1, 2**31 - 1),
    "num_labels": (1, 2**31 - 1),
    "label_start": (-(2**61), 2**61),
}
_OPTIONS = frozenset({*_BOUNDS, "balance_matches", "output_labels", "seed"})
_PAIRS_ONLY = "balance_matches=True makes pairs, so it needs k=0, but k is {}"
# Growing by a share keeps the total copying linear, and a small one wastes little memory.
_GROWTH = 1.25


class Sequences(NamedTuple):
    """The result of `DataSequence` for N rows.

    Attributes:
        data: `(2 + k, N, ...)`. Slot 0 is the batch itself.
        labels: `(N, 2 + k)` int64, the true label of each slot. None with `output_labels=False`.
        valid: `(N,)` bool. False where a partner could not be drawn; that slot repeats the anchor.

    Examples:
        >>> data, labels, valid = tritonops.nn.DataSequence(1)(torch.ones(3, 5), [0, 1, 1])
        >>> data.shape, valid
        (torch.Size([3, 3, 5]), tensor([False,  True,  True]))
    """

    data: Tensor
    labels: Tensor | None
    valid: Tensor


def _bounded(name: str, value: Any) -> int:
    return whole_number(name, value, *_BOUNDS[name])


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


class DataSequence(SequenceState):
    """Turns a labelled batch into pairs, triplets or longer tuples, using a cache of recent rows.

    In training mode each call first inserts the batch, evicting each label's oldest items. In
    `eval()` nothing is inserted, and training's random state is left alone; its draws follow a
    counter that is not saved. A positive is uniform over the label's cached items other than the
    anchor. A negative is uniform over the other labels that hold items, and then over that label's
    items. Every call draws afresh, CUDA graph replays included. Its cost does not grow with
    `num_labels`, nor, without ids, with `cache_size`.

    Calls, `reset()`, `.to()` and `load_state_dict()` are atomic. `.half()` casts a floating cache.
    `k`, `label_start`, `balance_matches` and `output_labels` can be set later, unless a CUDA graph
    holds the layer; setting another option raises `AttributeError`.

    Args:
        k: 0 makes pairs. From 1 to 1,024, slot 1 is a positive and the next `k` are independent
            negatives.
        cache_size: The number of items kept for each label. The cache holds
            `num_labels * cache_size` items, on one device.
        num_labels: The number of labels, which lets the layer compile whole and be captured. With
            None each call synchronises with the GPU, and the cache grows to the highest label seen,
            by at least a quarter at a time.
        label_start: The lowest label.
        balance_matches: For pairs. True, the default, gives even rows a positive and odd rows a
            negative. False gives only negatives.
        output_labels: Whether to return the label of each slot.
        seed: Fixes the draws, on every backend and device. None takes one from torch's generator.

    Examples:
        >>> layer = tritonops.nn.DataSequence(k=1, num_labels=2)
        >>> out = layer(torch.tensor([10, 20, 30]), torch.tensor([0, 1, 0]))
        >>> out.data[:, 0]  # the first row, its positive and its negative
        tensor([10, 30, 20])
    """

    _columns: list[Any] | None = None  # of the first batch that was a table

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
        self.k, self.cache_size = _bounded("k", k), _bounded("cache_size", cache_size)
        self.num_labels = None if num_labels is None else _bounded("num_labels", num_labels)
        self.label_start = _bounded("label_start", label_start)
        if balance_matches and self.k:
            raise ValueError(_PAIRS_ONLY.format(k))
        self.balance_matches = self.k == 0 if balance_matches is None else bool(balance_matches)
        self.output_labels = output_labels
        self._follows_data = True  # a layer that was not moved goes to its first batch's device
        self._prepare()
        with torch.inference_mode(False):
            cache = torch.empty(0, self.cache_size, dtype=torch.float32, device="cpu")
            state = torch.tensor([resolve_seed(seed), 0, 0, 0], device="cpu")
            self._adopt([cache, state.new_empty(0), state.new_empty(0), state])
        self._await_pretrained()

    def forward(self, data: Any, labels: Any, ids: Any = None) -> Sequences:
        """Draw partners for a batch.

        A label or id that is out of range, fractional or NaN raises `ValueError` and changes
        nothing. If only the GPU sees it, a later call raises; the row is not cached or `valid`, and
        gets the label `label_start - 1`.

        Args:
            data: `(N, ...)` of any dtype. The first batch fixes the item's shape, dtype and device,
                and a data frame's column names, which the state dict does not hold.
            labels: N integers from `label_start` up, in any real dtype.
            ids: N integers that identify the items, for at most 65,536 rows. A positive then never
                has the anchor's id. A label holds each id once, with its latest data and its
                original age; within a batch the first such row is cached. One id under two labels
                is two items. Ids take 8 bytes an item. Give them on every call or on none, also
                after `reset()`.

        Returns:
            `Sequences`, which never require grad.

        Examples:
            >>> tritonops.nn.DataSequence(k=2)(torch.ones(4, 8), [0, 0, 1, 1]).labels[0]
            tensor([0, 0, 1, 1])
        """
        outs = MISS
        if self.num_labels is not None and not self._follows_data:
            clock = None if self.training else self._eval_clock
            if ids is None and self.ids is None:
                outs = self._calls.attempt(
                    self.cache, self.counts, self.occupied, self.state, data, labels,
                    self.training, self.label_start, self.k, self.balance_matches, clock,
                )  # fmt: skip
            else:
                outs = self._calls_with_ids.attempt(
                    self.cache, self.counts, self.occupied, self.state, data, labels, self.ids, ids,
                    self.training, self.label_start, self.k, self.balance_matches, clock,
                )  # fmt: skip
        if outs is MISS:
            outs = self._checked_call(data, labels, ids)
        return Sequences._make(outs if self.output_labels else (outs[0], None, outs[2]))

    def cached(self, label: int) -> Tensor:
        """The cached items of one label. Synchronises with the GPU.

        Args:
            label: The label, as it appears in batches.

        Returns:
            A copy of its items, newest first.

        Examples:
            >>> layer = tritonops.nn.DataSequence()
            >>> _ = layer(torch.tensor([10, 20, 30]), [0, 1, 0])
            >>> layer.cached(0)
            tensor([10, 30])
        """
        self._monitor.check()
        last = LABEL_LIMIT if self.num_labels is None else self.label_start + self.num_labels - 1
        label = whole_number("label", label, self.label_start, last) - self.label_start
        if label >= len(self.counts):
            return self.cache.new_empty(0, *self.cache.shape[2:])
        count = int(self.counts[label])
        tickets = count - 1 - torch.arange(min(count, self.cache_size), device=self.cache.device)
        return gather_rows([self.cache[label]], tickets % self.cache_size)[0]

    def reset(self) -> None:
        """Empty the cache in place. The random state is kept.

        Examples:
            >>> layer = tritonops.nn.DataSequence()
            >>> _ = layer(torch.tensor([10, 20]), [0, 1])
            >>> layer.reset()
            >>> len(layer.cached(0))
            0
        """
        self._monitor.poll()
        commit([(t.zero_,) for t in (self.counts, self.occupied, self.state[FILLED : FILLED + 1])])

    def check(self) -> None:
        """Synchronise with the GPU, and raise `ValueError` for an unreported bad label or id.

        Examples:
            >>> tritonops.nn.DataSequence(num_labels=10).check()
        """
        self._monitor.check()

    def extra_repr(self) -> str:
        return f"k={self.k}, cache_size={self.cache_size}, num_labels={self.num_labels}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS and "_monitor" in vars(self) and self._assigned is None:
            value = self._checked_option(name, value)
        super().__setattr__(name, value)

    def _checked_option(self, name: str, value: Any) -> Any:
        """A value for an option of a layer that exists, if it can take effect."""
        if name == "seed":
            raise AttributeError("seed is fixed when a DataSequence is made; make a new one")
        if value == getattr(self, name):
            return getattr(self, name)
        held = len(self.counts)
        if name == "cache_size" or (name == "num_labels" and held and value not in (None, held)):
            raise AttributeError(f"{name} is fixed with the cache's shape; make a new DataSequence")
        if self._monitor.captured:
            raise AttributeError(
                f"a CUDA graph has captured this layer, and would keep its {name}; make a new "
                "DataSequence, load this one's state into it, and capture that"
            )
        if name == "balance_matches" and value and self.k:
            raise ValueError(_PAIRS_ONLY.format(self.k))
        if name not in _BOUNDS:
            return bool(value)
        return None if name == "num_labels" and value is None else _bounded(name, value)

    def __getstate__(self) -> dict[str, Any]:
        attributes = super().__getstate__().items()
        return {name: value for name, value in attributes if not isinstance(value, Calls)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._prepare()

    def _prepare(self) -> None:
        self._calls = data_sequence.prepared()
        self._calls_with_ids = data_sequence_with_ids.prepared()

    def _checked_call(self, data: Any, labels: Any, ids: Any) -> Any:
        self._stop_awaiting()
        if (ids is None) != (self.ids is None) and self.counts.shape[0]:
            this, earlier = ("no ids", "had them") if ids is None else ("ids", "had none")
            raise ValueError(
                f"this call has {this}, but the batches that made the cache {earlier}; give ids on "
                "every call or on none, or make a new DataSequence"
            )
        plain = isinstance(data, Tensor) or torch.compiler.is_compiling() or is_series(data)
        names = None if plain else column_names(data)
        data = _dense(in_order(data, names, self._columns, "data", "an earlier batch"), "data")
        if data.dim() == 0:
            raise ValueError("data is 0-dimensional; give a batch of shape (N, ...)")
        labels = _one_for_each_row(labels, "labels", data)
        ids = None if ids is None else _one_for_each_row(ids, "ids", data)
        grown = None
        if self.num_labels is None or self._follows_data or not self.counts.shape[0]:
            grown = self._with_room(data, labels, ids is not None)
        tensors = grown or self._tensors()
        if data.device != tensors[0].device:
            raise ValueError(f"data is on {data.device}, but the cache is on {tensors[0].device}")
        if labels.is_cpu and not data.is_cpu:
            if _readable(labels):
                highest_label(labels, self.label_start, tensors[1].shape[0])
            labels = upload(labels, data.device, "labels")
        if ids is not None and ids.is_cpu and not data.is_cpu:
            if _readable(ids):
                checked_ids(ids)
            ids = upload(ids, data.device, "ids")
        clock = None if self.training else self._eval_clock.to(tensors[0].device)
        options = bool(self.training), self.label_start, self.k, self.balance_matches, clock
        if ids is None:
            outs = self._calls.call(*tensors, data, labels, *options)
        else:
            outs = self._calls_with_ids.call(*tensors[:4], data, labels, tensors[4], ids, *options)
        if grown or self._follows_data:  # only now, so that a refused batch leaves no trace
            self._adopt(tensors, clock, _follows_data=False)
        if names and not self._columns:
            self._columns = names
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
        if on_host(labels.device) or self.num_labels is None:
            highest = highest_label(labels.cpu(), self.label_start, self.num_labels)
            if not on_host(labels.device):  # it has waited
                self._monitor.check()
        return self.num_labels or (
            held if highest < held else max(highest + 1, int(held * _GROWTH))
        )
