"""A replay buffer's prepared calls, and its quick ways for a step like one that it has checked."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from tritonops._core.arrays import numpy_view
from tritonops._core.checks import check_storage
from tritonops._core.host import as_tensor
from tritonops._core.layout import dense
from tritonops._ops.images.recipe import statistics_on
from tritonops._ops.replay import reference
from tritonops._ops.replay.extend import reference as extend_reference
from tritonops._ops.replay.keys.ops import FUTURE_KEYS, OVERWRITE
from tritonops._ops.replay.on_cpu import HostBuffer
from tritonops._ops.replay.sampling import SAMPLE
from tritonops._ops.replay.state import AddArguments, Request, describe_faults
from tritonops._ops.replay.writing import ADD, END_EPISODES, EXTEND, UPDATE
from tritonops._runtime.accelerator import is_observed
from tritonops._runtime.backend import chosen_backend, on_host, uses_kernels
from tritonops._runtime.executor import MISS
from tritonops._runtime.internals.dispatch import mark_static
from tritonops._runtime.monitor import Monitor
from tritonops._runtime.upload import (
    MOST_STAGED_BYTES,
    padded_bytes,
    pinned,
    refuse_in_capture,
    upload_all,
)
from tritonops._tensors.static import static_tensor
from tritonops.data._fields import builder
from tritonops.data._replay.inputs import A_VALUE, STEP_NAMES
from tritonops.data._replay.storage import Group, Storage

_MOST_ROUTES = 4
_NUMBERS = frozenset({bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64})
_signature = attrgetter("__class__", "dtype", "shape")

Values = list[Any]


class _Route(NamedTuple):
    """The way in for steps that hold NumPy arrays."""

    signatures: list[Any]  # of each value that it takes
    backend: str
    add: Callable[[Values, Values], Any]  # gives MISS if it did nothing


class BufferCalls:
    """All that is derived from a buffer's tensors, and is made again rather than saved."""

    def __init__(self, storage: Storage, state: Tensor, frames: int) -> None:
        self._storage = storage
        self._how = (frames, storage.observations, storage.stacks)  # the last arguments of adding
        self._written = [*storage.ledger, state]
        self._adds, self._routes = ADD.prepared(), list[_Route]()
        self._state, self._sample = state, SAMPLE.prepared().call
        self.update, self.end_episodes = UPDATE.prepared(), END_EPISODES.prepared()
        self.future_keys, self.overwrite = FUTURE_KEYS.prepared(), OVERWRITE.prepared()
        groups = storage.groups
        self.flat = not (storage.has_extras or any(group.paths[0] for group in groups))
        self._pickers = list(map(_picker, groups))
        spans = pairwise(accumulate((len(group.paths) for group in groups), initial=0))
        self._builders = [
            (builder(group.structure), group.structure, *span) for group, span in zip(groups, spans)
        ]
        # A draw's `settings`. Only CUDA has graphs, which would keep the host's numbers for ever.
        self.gamma_and_n_step: Tensor | None = None
        self.gamma: Tensor | None = None
        if state.is_cuda:
            self.gamma_and_n_step = static_tensor(dense((2,), torch.float64, state.device))
            self.gamma = self.gamma_and_n_step[:1]
            mark_static(self.gamma_and_n_step)
            mark_static(self.gamma)
        describe = partial(describe_faults, names=groups[0].names())
        self.monitor = Monitor(state, describe, (storage, state, self.gamma_and_n_step))

    def configure(self, gamma: float, n_step: int) -> None:
        """Give these to the draws that graphs have captured, too."""
        if self.gamma_and_n_step is not None:
            self.gamma_and_n_step[0].fill_(gamma)
            self.gamma_and_n_step[1].fill_(n_step)

    def sample(
        self, request: Request, next_obs: bool, whole: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The fields' rows, and the `Draws` from `key` on. Given keys are read with no Augment."""
        storage = self._storage
        means = storage.statistics and statistics_on(storage.device, storage.statistics)
        recipes = storage.convert if request.keys is None else storage.only_convert
        fields = storage.observations, recipes, next_obs, storage.stacks, whole
        return self._sample(storage.ledger, self._state, storage.stores, means, *fields, *request)

    def nests(self, fields: list[Any], next_obs: bool = True) -> list[Any]:
        """Flat tensors as `obs`, `next_obs`, `action` and `extras`. They may lack `next_obs`."""
        if not next_obs:
            obs, _, *rest = self.nests(fields[: self._storage.observations] + fields)
            return [obs, None, *rest]
        nests, traced = [], is_dynamo_compiling()
        for build, structure, start, end in self._builders:
            nests.append((structure.unflatten if traced else build)(fields[start:end]))
        return nests if self._storage.has_extras else [*nests, {}]

    def add(self, values: list[Tensor], step: list[Tensor], many: bool) -> None:
        """Add checked tensors on the buffer's device. `many` steps have the dims (time, envs)."""
        if step[0].shape[0]:
            call = EXTEND.call if many else self._adds.call
            call(self._written, self._storage.stores, values, step, *self._how)

    def check_stacks(self, values: list[Tensor], step: list[Tensor], many: bool) -> None:
        """Wait, and raise for a stack that does not slide."""
        for name, tensor in zip([*self._storage.names, *STEP_NAMES], values + step):
            check_storage(name, tensor)
        check = extend_reference.check_stacks if many else reference.check_stacks
        check(AddArguments([], self._storage.stores, values, step, *self._how))

    def add_again(self, values: Values, extras: Any, step: Values) -> bool:
        """Add `obs`, `next_obs`, `action` and the rest if they are like an earlier step."""
        if not self.flat or extras is not None:
            nests, values = [*values, extras], []
            no_extras = extras is None or (type(extras) is dict and not extras)
            if not (no_extras or self._storage.has_extras):
                return False
            try:
                for pick, nest in zip(self._pickers, nests):
                    values += pick(nest)
            except (LookupError, ValueError):
                return False
        if type(step[0]) is Tensor and type(values[0]) is Tensor:
            stores, (frames, count, stacks) = self._storage.stores, self._how
            added = self._adds.attempt(self._written, stores, values, step, frames, count, stacks)
            if added is not MISS:
                return True
        try:
            signatures = [*map(_signature, values), *map(_signature, step)]
        except AttributeError:
            values, step = _with_arrays(values), _with_arrays(step)
            if not all(isinstance(value, (np.ndarray, Tensor)) for value in values + step):
                return False
            signatures = [*map(_signature, values), *map(_signature, step)]
        for expected, backend, add in self._routes:
            if signatures == expected and backend == chosen_backend() and not is_observed():
                if add(values, step) is not MISS:
                    return True
                self._routes = []  # the buffer's memory has moved
        return False

    def remember_route(self, given: Values, checked: list[Tensor]) -> None:
        """Make a route for steps like this one: its values as they came, and as checked tensors."""
        given, storage, count = _with_arrays(given), self._storage, len(self._storage.models)
        arrays = [i for i, value in enumerate(given) if type(value) is not Tensor]
        for value, tensor in zip(given, checked):
            if type(value) is np.ndarray:
                if not value.dtype.isnative or value.shape != tensor.shape:
                    return
            elif type(value) is not Tensor or _signature(value) != _signature(tensor):
                return
        way = list(map(_signature, given)), chosen_backend()
        if not arrays or way in [route[:2] for route in self._routes]:
            return
        if is_observed() or storage.device.type not in ("cpu", "cuda"):
            return
        uncast = all(t.dtype == dtype for t, (_, dtype) in zip(checked, storage.models))
        if not on_host(storage.device):
            if sum(given[i].nbytes for i in arrays) > MOST_STAGED_BYTES:
                return
            add = self._through_tensors(_Staging(given, checked, arrays, storage.device), count)
        elif uncast and len(arrays) == len(given) and not uses_kernels(storage.device):
            add = self._numpy_route()
        else:
            add = self._through_tensors(lambda values: [as_tensor(v, "") for v in values], count)
        self._routes = [_Route(*way, add), *self._routes[: _MOST_ROUTES - 1]]

    def _numpy_route(self) -> Callable[[Values, Values], Any]:
        """From arrays to arrays, with no tensor in between."""
        storage, tensors = self._storage, self._storage.tensors
        host = HostBuffer(storage.ledger, storage.stores, *self._how)

        def add(values: Values, step: Values) -> Any:
            if not host.views(tensors):
                return MISS
            increment_version(tensors)
            return host.add(values, step)

        return add

    def _through_tensors(
        self, convert: Callable[[Values], list[Tensor]], count: int
    ) -> Callable[[Values, Values], Any]:
        storage, attempt, call = self._storage, self._adds.attempt, self._adds.call
        held, options, poll = (self._written, storage.stores), self._how, self.monitor.poll

        def add(values: Values, step: Values) -> None:
            poll()  # another stream may still be reading the staging block
            tensors = convert(values + step)
            if attempt(*held, tensors[:count], tensors[count:], *options) is MISS:
                tensors = upload_all([x.detach() for x in tensors], storage.device, A_VALUE)
                call(*held, tensors[:count], tensors[count:], *options)

        return add


class _Staging:
    """Takes a step's arrays to the device in one transfer, into tensors that each step reuses."""

    def __init__(
        self, given: Values, checked: list[Tensor], arrays: list[int], device: torch.device
    ) -> None:
        sizes = [padded_bytes(given[i].nbytes) for i in arrays]
        *offsets, self._size = accumulate(sizes, initial=0)
        self._record = np.dtype(
            {
                "names": list(map(str, arrays)),
                "formats": [(given[i].dtype, given[i].shape) for i in arrays],
                "offsets": offsets,
                "itemsize": self._size,
            }
        )
        self._block = static_tensor(dense((self._size,), torch.uint8, device))
        self._pinned, self._arrays = device.type == "cuda", arrays
        self._parts = [
            self._block[start : start + given[i].nbytes].view(checked[i].dtype).view(given[i].shape)
            for i, start in zip(arrays, offsets)
        ]

    def __call__(self, values: Values) -> list[Tensor]:
        if self._pinned:
            refuse_in_capture(A_VALUE, self._block.device)
            host = pinned((self._size,), torch.uint8, self._block.device)
        else:
            host = torch.empty(self._size, dtype=torch.uint8, device="cpu")
        all_arrays = len(values) == len(self._parts)
        arrays = values if all_arrays else [values[i] for i in self._arrays]
        numpy_view(host).view(self._record)[0] = tuple(arrays)
        self._block.copy_(host, non_blocking=True)
        if all_arrays:
            return self._parts
        for i, part in zip(self._arrays, self._parts):
            values[i] = part
        return values


def _with_arrays(values: Values) -> Values:
    """`values` with arrays in place of numbers and of flat lists of numbers."""
    return [
        np.array(value, ndmin=1)
        if type(value) in _NUMBERS
        or (type(value) is list and _NUMBERS.issuperset(map(type, value)))
        else value
        for value in values
    ]


def _picker(group: Group) -> Callable[[Any], Any]:
    """`group.take`, but quicker for a lone field and for a flat dict or tuple."""
    if not group.paths[0]:
        return lambda nest: (nest,)
    kind, count = group.structure.type, len(group.paths)
    if kind not in (dict, tuple) or any(len(path) > 1 for path in group.paths):
        return group.take
    keys = group.structure.context or range(count)

    def pick(nest: Any) -> Values:
        if type(nest) is kind and len(nest) == count:
            return [nest[key] for key in keys]
        return group.take(nest)

    return pick
