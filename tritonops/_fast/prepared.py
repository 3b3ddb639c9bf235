"""Prepared calls: check and plan once, and then only guard, allocate and launch.

A call finds its code in one of three places, each slower than the one before:

1. Among the recent calls, by a cheap hint. That function's own guard says whether it fits.
2. In its *family*: the calls that differ from it only in sizes and strides. Once a size has
   changed, the family is planned with `Symbol`s, so a further change only redoes the arithmetic.
3. Nowhere, and then it is checked and planned. If such calls seldom come again, as with long lists
   of unlike tensors, the plan is carried out as it is, and no code is written for it.

An operator may also have a fast path, which comes before 2 and serves new sizes with no plan.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.layout import VECTOR_BYTES
from tritonops._fast import borrowed, driver
from tritonops._fast.codegen import Planned, compile_source, generate
from tritonops._fast.fresh_lists import SHORT_CUTS, SHORT_LIST, recent_sizes
from tritonops._fast.lookup import lookups
from tritonops._fast.tracing import TracedCall
from tritonops._runtime import executor
from tritonops._runtime.accelerator import why_off
from tritonops._runtime.backend import chosen_backend, inherited_backend, passes, run_on
from tritonops._runtime.executor import MISS, Calls, Function, Operation, execute
from tritonops._runtime.schema import PLAIN_TENSORS, check_tensors, tensors_in

# What one `PreparedCalls` may hold. Past it all is dropped, and calls in use are prepared again.
MOST_BYTES = 16 * 2**20
# Measured sizes: of compiled code with its constants for each character of source, of a function
# that is bound to one shape, and of what that holds for each tensor.
_BYTES_PER_CHARACTER, _BYTES_PER_BINDING, _BYTES_PER_TENSOR = 12, 2000, 800
_MOST_WITH_ONE_HINT = 8
_MOST_BINDINGS = 512  # keeps shapes that never repeat from filling the CPU's cache
_MOST_GENERAL_PLANS = 16  # of one family
_MOST_SYMBOLS = 256  # with more, one plan's conditions would seldom hold again
# Which of a family's misses get a plan with symbols. A long list's first may well be its last.
_PLANNED_MISSES, _PLANNED_MISSES_OF_LONG_LISTS = range(1, _MOST_GENERAL_PLANS + 1), range(2, 5)
_RETRY_EVERY = 64  # misses, after which a family gets one more plan with symbols
_BYTES_PER_FAMILY, _BYTES_PER_SIZE, _BYTES_PER_MISS = 1000, 64, 128

Recent = dict[int, tuple[Function, ...]]


class _Described(NamedTuple):
    tensors: list[Tensor]
    family: tuple[Any, ...]
    sizes: tuple[int, ...]  # each tensor's shape and strides, and then the `SymInt`s
    alignments: list[int]  # of each tensor's address
    long: bool  # some list is longer than SHORT_LIST


class _Family:
    """The plans of a family. Each is a function `bind`; see `codegen.py`."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.first = sizes
        self.varying: frozenset[int] = frozenset()  # positions in `sizes`
        self.exact: dict[tuple[int, ...], list[Function]] = {}
        self.general: list[Function] = []
        self.misses = 0
        self.unprepared: set[int] = set()  # hashes of the calls that ran without code

    def note_miss(self, described: _Described, dispatched: bool) -> frozenset[int] | None:
        """Which sizes this call's plan leaves open, or None if it should get no code yet."""
        sizes = described.sizes
        self.varying |= {i for i, (a, b) in enumerate(zip(sizes, self.first)) if a != b}
        self.misses += 1
        planned_misses = _PLANNED_MISSES_OF_LONG_LISTS if described.long else _PLANNED_MISSES
        worth_a_plan = self.misses in planned_misses or self.misses % _RETRY_EVERY == 0
        if worth_a_plan and len(self.varying) <= _MOST_SYMBOLS:
            return self.varying
        key = hash((sizes, dispatched))  # a call that records a gradient comes by both ways
        if key in self.unprepared:
            return frozenset()
        self.unprepared.add(key)
        return None


class PreparedCalls(Calls):
    """Its `call` skips the dispatcher when that would only pass the call on."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        self._short_cut = SHORT_CUTS.get(operation.name)
        self._roles = [(p.role, p.listed, p.types, p.item_types) for p in operation.parameters]
        self._plain: Recent = {}  # calls that may skip the dispatcher
        self._dispatched: Recent = {}
        self._families: dict[tuple[Any, ...], _Family] = {}
        self._compiled: dict[str, Function] = {}
        self._plan_bytes = self._binding_bytes = self._bindings = 0
        self.plans = self.sources = 0  # how many it has made, for tests and tools
        slow = operation.dispatch, self._call_anew, self._run_anew, self._autograd_anew
        make = lookups(operation.name, operation.parameters)
        functions = map(borrowed.keep_eager, make(self._plain, self._dispatched, *slow))
        self._hint, self.attempt, self.call, self.run, self.autograd = functions
        self._record_kernels = partial(operation.recorder(True), self.run)

    def _prepare_plain(self, *args: Any) -> Any:
        """Prepare and make a call that may skip the dispatcher. For any other, return `MISS`."""
        if why_off() or borrowed.is_observed():
            return MISS
        if self._short_cut and (result := self._short_cut(self._record_kernels, *args)) is not MISS:
            return result
        described = self._describe(args, PLAIN_TENSORS)
        if described is None or not borrowed.dispatches_plainly(described.tensors):
            return MISS
        tracked = any([t.requires_grad for t in described.tensors])
        tracked = tracked and not borrowed.autograd_is_bypassed()
        return self._bind_and_run(self._plain, described, tracked, args)

    def _call_anew(self, *args: Any) -> Any:
        result = self._prepare_plain(*args)
        return self.operation.dispatch(*args) if result is MISS else result

    def _autograd_anew(self, *args: Any) -> Any:
        if passes.is_bw:
            if name := inherited_backend():
                return run_on(name, self._autograd_anew, *args)
            if (result := self.attempt(*args)) is not MISS:
                return result
        if (result := self._prepare_plain(*args)) is not MISS:
            return result
        # With only the device's kernel left, a second trip to the dispatcher is spared.
        plain = not why_off() and borrowed.dispatches_plainly(tensors_in(args))
        return self.operation.autograd(*args, proceed=self.run if plain else None)

    def _run_anew(self, *args: Any) -> Any:
        if why_off():
            return self._execute(*args)
        if self._short_cut and (result := self._short_cut(None, *args)) is not MISS:
            return result
        check_tensors(self.operation.parameters, args)
        described = self._describe(args, None)
        assert described, "the dispatcher has checked the types"
        return self._bind_and_run(self._dispatched, described, False, args)

    def _describe(self, args: Sequence[Any], classes: Any) -> _Described | None:
        """None if an argument is not of a plain type, or a tensor is not of the `classes`."""
        tensors: list[Tensor] = []
        family: list[Any] = [chosen_backend(), torch.is_autocast_enabled("cpu")]
        sizes: list[int] = []
        numbers: list[int] = []
        long_lists: list[slice] = []  # of `tensors`
        long = False
        for (role, listed, types, item_types), arg in zip(self._roles, args):
            if type(arg) not in types and (classes or role != "tensor"):
                return None
            if arg is None or role == "per_call":
                family.append(len(arg) if listed and arg is not None else None)
                continue
            items = arg if listed else (arg,)
            family.append(len(items))
            long |= len(items) > SHORT_LIST
            if role == "tensor":
                if len(items) > SHORT_LIST:
                    long_lists.append(slice(len(tensors), len(tensors) + len(items)))
                tensors += items
            elif listed and not item_types.issuperset(map(type, items)):
                return None
            elif role == "size":
                numbers += items
            else:
                family += items
        if classes and not (tensors and classes.issuperset(map(type, tensors))):
            return None
        forms, alignments = [], []
        try:
            for tensor in tensors:
                forms.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
                alignments.append(gcd(tensor.data_ptr(), VECTOR_BYTES))
        except RuntimeError:  # it has no strides or no memory, which is the dispatcher's business
            if classes:
                return None
            raise
        for shape, strides, dtype, device in forms:
            sizes += shape
            sizes += strides
            family += dtype, device, len(shape)
        # Alike tensors of a long list all get their least alignment. Otherwise each choice of rows
        # from a table would start a new family.
        for part in long_lists:
            alike = forms[part]
            if alike.count(alike[0]) == len(alike):
                alignments[part] = [min(alignments[part])] * len(alike)
        return _Described(tensors, (*family, *alignments), (*sizes, *numbers), alignments, long)

    def _bind_and_run(self, recent: Recent, described: _Described, tracked: bool, args: Any) -> Any:
        tensors, sizes, guard = described.tensors, described.sizes, None
        for bind in self._plans(described, args, recent is self._dispatched):
            if guard is None:
                written = executor.checked_targets(self.operation, args)
                guard = borrowed.tensor_guard(tensors, written)
            run = bind(sizes, guard, tracked, args)
            if run is None:
                continue
            # Before the call, which may write: nothing that can fail may follow a write.
            size = _BYTES_PER_BINDING + _BYTES_PER_TENSOR * len(tensors)
            if self._bindings >= _MOST_BINDINGS or self.nbytes + size > MOST_BYTES:
                self._forget_bindings()
            self._bindings += 1
            self._binding_bytes += size
            hint = self._hint(*args)
            others = recent.get(hint, ())[: _MOST_WITH_ONE_HINT - 1]
            recent[hint] = (run, *others)
            result = run(*args)
            if result is not MISS:
                return result
            recent[hint] = others
        if tracked and torch.is_grad_enabled():
            return self.operation.recorder(False)(self.run, *args)
        self.plans += 1
        return execute(self.operation, args, driver.launcher, described.alignments)

    def _plans(self, described: _Described, args: Any, dispatched: bool) -> Iterator[Function]:
        """The plans that may fit, and last a new one that does, if the call is worth one."""
        family, sizes = self._families.get(described.family), described.sizes
        if family is None:
            family = _Family(sizes)
            self._hold(_BYTES_PER_FAMILY + _BYTES_PER_SIZE * (len(sizes) + len(described.family)))
            self._families[described.family] = family
        yield from family.exact.get(sizes, ())
        yield from family.general
        symbolic = family.note_miss(described, dispatched)
        if symbolic is None or any(why_off(t.device) for t in described.tensors if t.is_cuda):
            self._hold(_BYTES_PER_MISS)
            return
        bind = self._compile(described, args, {i: family.first[i] for i in symbolic})
        if symbolic:
            family.general = [bind, *family.general[: _MOST_GENERAL_PLANS - 1]]
        else:
            family.exact.setdefault(sizes, []).append(bind)
        self._families[described.family] = family  # the plan may have pushed all others out
        yield bind

    def _compile(self, described: _Described, args: Any, symbolic: dict[int, int]) -> Function:
        operation, call = self.operation, TracedCall(described.tensors)
        executor.checked_targets(operation, args)
        parameters, on_kernels = operation.parameters, executor.on_kernels(call)
        sizes = call.with_symbols(described.sizes, symbolic) if symbolic else described.sizes
        planned_args = call.take(parameters, args, sizes, described.alignments)
        self.plans, self.sources = self.plans + 1, self.sources + 1
        result = operation.build(call, on_kernels, planned_args)
        differentiate = operation.differentiator(call, on_kernels, self.run)
        planned = Planned(
            call, parameters, planned_args, result, on_kernels, self.run, differentiate
        )
        source, constants = generate(planned, operation.writes_for_users)
        self._hold(_BYTES_PER_CHARACTER * len(source))
        make = self._compiled.get(source) or compile_source(source, operation.name)
        self._compiled[source] = make
        return make(*constants)

    def _hold(self, size: int) -> None:
        """Make room for so many more bytes of plans."""
        if self._plan_bytes + size > MOST_BYTES // 2:
            self.forget()
        self._plan_bytes += size

    @property
    def nbytes(self) -> int:
        """About how much memory is held."""
        return self._plan_bytes + self._binding_bytes

    def _forget_bindings(self) -> None:
        self._plain.clear()
        self._dispatched.clear()
        self._binding_bytes = self._bindings = 0

    def forget(self) -> None:
        self._forget_bindings()
        self._families.clear()
        self._compiled.clear()
        self._plan_bytes = 0
        recent_sizes.clear()
