"""Rows as unit vectors, and the gradient of that, as `F.normalize` has them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import ELEMENTS, Element
from tritonops._core.layout import VECTOR_BYTES, Layout, gcd
from tritonops._ops.casts import to_number, to_stored
from tritonops._ops.indexing import ceil_div, multiple, power_of_two, typed
from tritonops._runtime.call import Call, address, pointer
from tritonops._runtime.kernels import tl, triton
from tritonops._runtime.library import step

LEAST_NORM = 1e-12
MOST_FEATURES = 2**16  # a program holds whole rows
_LEAST_NORM = tl.constexpr(LEAST_NORM)


@dataclass(frozen=True)
class RowSpec:
    """How a kernel loads or stores whole rows of a matrix."""

    element: Element
    vector: int  # 1 also says that a row's numbers may lie apart
    width: int  # the features, rounded up


def rows_of(x: Layout) -> tuple[tuple[Any, ...], RowSpec]:
    """What `load_rows` and `store_rows` take."""
    vector = VECTOR_BYTES // x.dtype.itemsize
    even = x.strides[1] == 1 and gcd(vector, x.shape[1], x.strides[0]) == vector
    vector = vector if even and x.alignment == VECTOR_BYTES else 1
    spec = RowSpec(ELEMENTS[x.dtype], vector, max(power_of_two(x.shape[1]), 128))
    return (address(x), *x.shape, *x.strides), spec


def row_launch(spec: RowSpec) -> tuple[int, int]:
    """The rows of a program, and its warps."""
    return max(512 // spec.width, 1), min(max(spec.width // 512, 1), 16)


@triton.jit
def _addresses(x: tl.tuple, row: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    size: tl.constexpr = SPEC.vector * SPEC.element.size
    at = tl.arange(0, SPEC.width)[None, :]
    start = typed(x[0], SPEC.element.stored, size) + row[:, None] * multiple(x[3], SPEC.vector)
    inside = live[:, None] & (at < multiple(x[2], SPEC.vector))
    return start + (at if SPEC.vector > 1 else at * x[4]), inside


@triton.jit
def load_rows(x: tl.tuple, row: tl.tensor, live: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    at, inside = _addresses(x, row, live, SPEC)
    return to_number(tl.load(at, inside, other=0), SPEC.element)


@triton.jit
def store_rows(
    x: tl.tuple, row: tl.tensor, live: tl.tensor, values: tl.tensor, SPEC: tl.constexpr
) -> None:
    at, inside = _addresses(x, row, live, SPEC)
    tl.store(at, to_stored(values, SPEC.element), inside)


@triton.jit
def norm_of(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(rows * rows, 1, keep_dims=True))


@triton.jit
def unit_of(rows: tl.tensor) -> tl.tuple:
    """The unit vectors, and what the rows were multiplied by."""
    scale = 1 / tl.maximum(norm_of(rows), _LEAST_NORM, tl.PropagateNan.ALL)
    return rows * scale, scale


@triton.jit
def pulled_back(grad: tl.tensor, unit: tl.tuple) -> tl.tuple:
    """The rows' gradient from that of `unit_of` them, and the part that lay along each row."""
    along = tl.sum(grad * unit[0], 1, keep_dims=True)
    return (grad - along * unit[0]) * unit[1], along


def unit_in_torch(
    x: Tensor, dtype: torch.dtype, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    scale = 1 / torch.linalg.vector_norm(x := x.to(dtype), dim=-1, keepdim=True).clamp_min(
        LEAST_NORM
    )
    return torch.mul(x, scale, out=out), scale


def pulled_back_in_torch(grad: Tensor, unit: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    along = (grad * unit[0]).sum(-1, keepdim=True)
    return grad.addcmul(along, unit[0], value=-1) * unit[1], along


class Units(NamedTuple):
    """Each of a few matrices goes to its float32 or float64 place, all in one launch."""

    inputs: Any
    outs: Any


@triton.jit
def unit_kernel(inputs: tl.tuple, outs: tl.tuple, SPECS: tl.constexpr, ROWS: tl.constexpr) -> None:
    """One program scales the same ROWS rows of each matrix."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    for i in tl.static_range(len(inputs)):
        if tl.program_id(0) * ROWS < inputs[i][1]:
            rows = load_rows(inputs[i], row, row < inputs[i][1], SPECS[i][0])
            rows = rows.to(tl.float64 if SPECS[i][1].element.size == 8 else tl.float32)
            store_rows(outs[i], row, row < inputs[i][1], unit_of(rows)[0], SPECS[i][1])


def _plan_units(call: Call, args: Units) -> None:
    (inputs, in_specs), (outs, out_specs) = (zip(*map(rows_of, side)) for side in args)
    rows, warps = row_launch(in_specs[0])
    programs = ceil_div(max(x.shape[0] for x in args.inputs), rows)
    specs = Specs(tuple(map(Specs, zip(in_specs, out_specs))))
    call.launch(
        unit_kernel,
        programs,
        warps=warps,
        wide=True,
        inputs=inputs,
        outs=outs,
        SPECS=specs,
        ROWS=rows,
    )


@dataclass(frozen=True)
class Specs:
    """Several specs as one constant."""

    items: tuple[Any, ...]

    def __getitem__(self, index: int) -> Any:
        return self.items[index]


def _units_in_torch(args: Units) -> None:
    for x, out in zip(*args):
        unit_in_torch(x, out.dtype, out)


class UnitGradient(NamedTuple):
    x: Any
    grad: Any  # of its unit vectors
    out: Any  # may be `grad`
    temperature: Any
    along: Any  # with a temperature, gets each row's share of its gradient
    sides: float  # of the matrix, that `grad` is summed over


@triton.jit
def pull_back_kernel(
    matrices: tl.tuple, heat: tl.tuple, SPECS: tl.constexpr, HEAT: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """One program gives ROWS rows their gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < matrices[0][1]
    grad = load_rows(matrices[1], row, live, SPECS[1])
    grad, along = pulled_back(
        grad, unit_of(load_rows(matrices[0], row, live, SPECS[0]).to(grad.dtype))
    )
    tl.debug_barrier()
    store_rows(matrices[2], row, live, grad, SPECS[2])
    if HEAT:
        share = -along / (tl.load(heat[0]).to(grad.dtype) * heat[2].to(grad.dtype))
        tl.store(heat[1] + row[:, None], share, live[:, None])


def _plan_pull_back(call: Call, args: UnitGradient) -> None:
    matrices, specs = zip(*map(rows_of, args[:3]))
    rows, warps = row_launch(specs[0])
    call.launch(
        pull_back_kernel,
        ceil_div(args.x.shape[0], rows),
        warps=warps,
        wide=True,
        matrices=matrices,
        heat=(pointer(args.temperature), pointer(args.along), args.sides),
        SPECS=Specs(specs),
        HEAT=args.along is not None,
        ROWS=rows,
    )


def _pull_back_in_torch(args: UnitGradient) -> None:
    grad, along = pulled_back_in_torch(args.grad, unit_in_torch(args.x, args.grad.dtype))
    args.out.copy_(grad)
    if args.along is not None:
        args.along.copy_(-along[:, 0] / args.temperature / args.sides)


to_units = step("units(Tensor[] inputs, Tensor[] outs)", _units_in_torch, _plan_units, Units)
pull_back = step(
    "pull_back(Tensor x, Tensor grad, Tensor out, Tensor? temperature, Tensor? along, float sides)",
    _pull_back_in_torch,
    _plan_pull_back,
    UnitGradient,
)
