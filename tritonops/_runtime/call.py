"""`Call`: the list of allocations, launches and torch steps that an operator's plan writes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import VECTOR_BYTES, Layout
from tritonops._core.symbols import Symbol, Trace, value_of
from tritonops._runtime.launch import Hardware, Variant, map_leaves


@dataclass(frozen=True)
class Pointer:
    """A kernel argument that is the address of a tensor, or of a view into one."""

    target: Layout | None  # None gives a null pointer
    type: str
    aligned: bool = False


def pointer(target: Layout | None, stored: str | None = None, aligned: bool = False) -> Pointer:
    """A pointer to the first element of `target`, as the Triton type `stored` or as its own.

    `aligned` promises the compiler a multiple of 16 bytes.
    """
    stored = stored or (ELEMENTS[target.dtype].stored if target else "uint8")
    return Pointer(target, "*" + stored.replace("uint", "u").replace("int", "i"), aligned)


def address(target: Layout | None) -> Pointer:
    """The same as a plain int64, for a kernel that learns its type later."""
    return Pointer(target, "i64")


class Launch(NamedTuple):
    variant: Variant
    programs: int
    arguments: tuple[Any, ...]  # in the kernel's order, constants included


@dataclass(frozen=True)
class TorchStep:
    """A Python call. As an argument of a later step, or as a result, it stands for its value."""

    number: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    differentiable: bool


class Call:
    """What one call of an operator does. A plan fills it in from layouts alone.

    Every layout that a plan gets, or makes with `allocate`, knows which tensor it describes, and so
    do the views that its methods give. Sizes and strides may be `Symbol`s: compute and compare as
    with ints, but take `gcd` from `_core.symbols`, and put none in a set or a cache.
    """

    def __init__(
        self, device: torch.device, hardware: Hardware, trace: Trace, addresses: Sequence[int]
    ) -> None:
        self.device, self.hardware, self.trace = device, hardware, trace
        self.allocations: list[Layout] = []
        self.checks: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.steps: list[Launch | TorchStep] = []
        self.inputs = len(addresses)
        self.wholes: Sequence[Layout] = ()  # of the inputs
        self._addresses = addresses

    def allocate(self, layout: Layout) -> Layout:
        """A new, uninitialised tensor. All are allocated before the first step runs."""
        number = self.inputs + len(self.allocations)
        layout = layout._replace(base_alignment=VECTOR_BYTES, offset=0, tensor=number)
        self.allocations.append(layout)
        return layout

    def launch(
        self,
        kernel: Any,
        programs: int,
        /,
        *,
        warps: int = 4,
        wide: bool = False,
        asserts: bool = False,
        loads_first: bool = False,
        **arguments: Any,
    ) -> None:
        """Launch `kernel` on the current stream. Nothing can come between neighbouring launches.

        Arguments with upper-case names are compile-time constants. The others are pointers,
        numbers or tuples of them. An int is int64 if `wide` and int32 if not, whatever its value,
        and a float is float64. `asserts` keeps the kernel's `tl.device_assert`s.

        NVIDIA's assembler saves registers by moving loads behind the use of earlier ones, so that a
        thread waits for each in turn. `loads_first` lets it spend registers instead.
        """

        def type_of(value: Any) -> str:
            if isinstance(value, Pointer):
                return value.type
            return "fp64" if isinstance(value_of(value), float) else "i64" if wide else "i32"

        names = kernel.arg_names
        named = {n: _fixed(arguments[n]) if n.isupper() else arguments[n] for n in names}
        variant = Variant(
            kernel,
            tuple("constexpr" if n.isupper() else map_leaves(type_of, named[n]) for n in names),
            tuple(i for i, n in enumerate(names) if type(named[n]) is Pointer and named[n].aligned),
            tuple((name, value) for name, value in named.items() if name.isupper()),
            int(warps),
            asserts,
            loads_first,
        )
        if programs:
            self.steps.append(Launch(variant, programs, tuple(named.values())))

    def torch(
        self, function: Callable[..., Any], *args: Any, differentiable: bool = False
    ) -> TorchStep:
        """Call `function`. A layout among `args`, or in a list there, becomes its whole tensor.

        `differentiable` says that torch's own gradient of the step is the operator's.
        """
        step = TorchStep(len(self.steps), function, args, differentiable)
        self.steps.append(step)
        return step

    def view(self, layout: Layout) -> Layout | TorchStep:
        """What gives a torch step just this view of a tensor."""
        if layout is [*self.wholes, *self.allocations][layout.tensor]:
            return layout
        offset = layout.offset // layout.dtype.itemsize
        return self.torch(_view, layout, tuple(layout.shape), tuple(layout.strides), offset)

    def check(self, function: Callable[..., None], *args: Any) -> None:
        """As `torch`, for a function that only looks at the inputs and may raise.

        It runs before all steps, and before autograd is told that any tensor was written.
        """
        self.checks.append((function, args))

    def holds(self, condition: Callable[[], bool]) -> bool:
        """`condition()`. A later call for which it differs gets another plan."""
        return bool(self.trace.symbol(f"{self.trace.constant(condition)}()", condition(), True))

    def overlaps(self, reads: Sequence[Layout], writes: Sequence[Layout]) -> bool:
        """Whether the memory of one of `reads` meets that of one of `writes`, as `holds` does.

        Interleaved tensors count as meeting.
        """
        sides = [[self._range(x) for x in side if self._is_input(x)] for side in (reads, writes)]
        if not all(sides):
            return False
        names = [[(start.name, end.name) for start, end in side] for side in sides]
        if len(reads) * len(writes) <= 8:
            code = " or ".join(f"{a} < {d} and {c} < {b}" for a, b in names[0] for c, d in names[1])
        else:
            lists = (", ".join(f"({start}, {end})" for start, end in side) for side in names)
            code = "{}([{}], [{}])".format(self.trace.constant(_ranges_meet), *lists)
        values = ([(start.value, end.value) for start, end in side] for side in sides)
        return bool(self.trace.symbol(code, _ranges_meet(*values), True))

    def address_of(self, tensor: int) -> Symbol:
        """The address of one of the call's inputs."""
        return self.trace.symbol(f"t{tensor}.data_ptr()", self._addresses[tensor], True)

    def _is_input(self, layout: Layout) -> bool:
        return layout.tensor < self.inputs and 0 not in layout.shape

    def _range(self, layout: Layout) -> tuple[Symbol, Symbol]:
        start = self.address_of(layout.tensor) + layout.offset
        return start, start + layout.span


def _view(tensor: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def _ranges_meet(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> bool:
    starts, ends = zip(*sorted(second))
    farthest = [0, *accumulate(ends, max)]
    return any(start < farthest[bisect_left(starts, end)] for start, end in first)


def _fixed(value: Any) -> Any:
    """A compile-time constant, with each symbol in it tied to its present value."""
    if type(value) is Symbol:
        return int(value)
    if is_dataclass(value) and not isinstance(value, type):
        try:
            hash(value)
        except TypeError:  # it holds a symbol
            return replace(value, **{f.name: _fixed(getattr(value, f.name)) for f in fields(value)})
    return map_leaves(_fixed, value) if isinstance(value, tuple) else value
