"""The operators behind the pair losses: a walk over the tiles, and the same for the gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.layout import Layout, allocate, dense, layout_of
from tritonops._ops.losses.steps import Finish, Pairs, finish, pass_over, splits_for
from tritonops._ops.losses.units import MOST_FEATURES, UnitGradient, Units, pull_back, to_units
from tritonops._ops.mining.labels import LABELS, Labels
from tritonops._ops.search import tiles
from tritonops._ops.search.tiles import size_of, spans
from tritonops._runtime.autograd import Gradient
from tritonops._runtime.backend import uses_kernels
from tritonops._runtime.launch import hardware
from tritonops._runtime.library import Operator
from tritonops._runtime.schema import ending_in

LOSSES = ("supcon", "info_nce", "multi_similarity")
CPU_TILE = 2**18  # with its masks and temporaries it stays in cache
_OPTIONS = "str loss, float scale, float alpha, float base"


class Arguments(NamedTuple):
    embeddings: Any
    candidates: Any
    temperature: Any
    loss: str
    scale: float
    alpha: float
    base: float
    mean: bool  # or else the loss is a sum
    given: Labels


class BackwardArguments(NamedTuple):
    grad: Any
    embeddings: Any
    candidates: Any
    temperature: Any
    kept: Any
    totals: Any
    loss: str
    scale: float
    alpha: float
    base: float
    to_candidates: bool  # whether they need a gradient
    given: Labels


def check_embeddings(x: Layout, candidates: Layout | None, given: Labels) -> None:
    if given.labels is None:
        raise TypeError("labels is None; give one number for each row")
    tiles.check_pairs("embeddings", x, candidates, given)
    for name, each in (("embeddings", x), ("candidates", candidates or x)):
        if not each.dtype.is_floating_point:
            raise TypeError(f"{name} is {each.dtype}; give floats")
    if x.shape[1] > MOST_FEATURES:
        raise ValueError(f"embeddings has {x.shape[1]} features; give at most {MOST_FEATURES}")


def unit_blocks(x: Tensor, candidates: Tensor | None, width: int) -> Iterator[Any]:
    """The unit rows of `x`, with each block of columns and its candidates' unit rows."""
    units = x.new_empty(x.shape, dtype=tiles.number_type(x, candidates))
    if candidates is None:
        to_units(Units([x], [units]))
        yield from ((units, some, units[some]) for some in spans(0, len(x), width))
        return
    room = units.new_empty(min(width, len(candidates)), x.shape[1])
    for some in spans(0, len(candidates), width):
        block, first = room[: size_of(some)], some.start == 0
        to_units(Units([candidates[some]] + [x] * first, [block] + [units] * first))
        yield units, some, block


class _TileLoop:
    """The tiles of one call's cosines."""

    def __init__(self, args: Any) -> None:
        self.x, others = args.embeddings.detach(), (args.candidates, args.temperature)
        self.candidates, temperature = (x if x is None else x.detach() for x in others)
        self.dtype = tiles.number_type(self.x, self.candidates)
        self.tags, (self.rows, features) = args.given.tags(self.candidates is None), self.x.shape
        self.columns = self.rows if self.candidates is None else len(self.candidates)
        most = min(tiles.TILE, CPU_TILE) if tiles.on_cpu_path(self.x) else tiles.TILE // 2
        self.height = max(min(self.rows, tiles.whole_vectors(int(most**0.5))), 1)
        self.width = tiles.whole_vectors(min(most // self.height, 4 * tiles.PANEL // features))
        self.buffer = self.x.new_empty(
            self.height * min(self.width, self.columns), dtype=self.dtype
        )
        self.options = args.loss, temperature, args.scale, args.alpha, args.base

    def blocks(self) -> Iterator[tuple[Tensor, slice, Tensor]]:
        return unit_blocks(self.x, self.candidates, self.width)

    def tiles(self, units: Tensor, some: slice, block: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for rows in spans(0, self.rows, self.height):
            yield rows, torch.mm(units[rows], block.T, out=tiles.tile_in(self.buffer, rows, some))


def _results(args: Arguments) -> tuple[Layout, ...]:
    tiles.check_choice("loss", args.loss, LOSSES)
    check_embeddings(x := args.embeddings, args.candidates, args.given)
    if (heat := args.temperature) and (heat.shape or not heat.dtype.is_floating_point):
        raise ValueError(
            f"temperature is {heat.dtype} of shape {tuple(heat.shape)}; give one float"
        )
    dtype = tiles.number_type(x, args.candidates)
    return tuple(dense(shape, dtype, x.device) for shape in ((), (x.shape[0], 4), (3,)))


def _forward(args: Arguments) -> tuple[Tensor, ...]:
    walk, device = _TileLoop(args), args.embeddings.device
    results = loss, kept, totals = [*map(walk.buffer.new_empty, ((), (walk.rows, 4), (3,)))]
    if not (walk.rows and walk.columns):
        return tuple(result.zero_() for result in results)
    splits = splits_for(
        walk.height, min(walk.width, walk.columns), hardware(device).multiprocessors
    )
    sums = walk.buffer.new_empty(splits if uses_kernels(device) else 1, walk.rows, 4)
    stages = ["sums", "positives"] if args.loss == "info_nce" else ["sums"]
    # The second stage needs a row's whole first sum, so longer rows have their tiles made twice.
    for sweep in [stages] if walk.columns <= walk.width else [[stage] for stage in stages]:
        for units, some, block in walk.blocks():
            for rows, tile in walk.tiles(units, some, block):
                own, fresh, tags = sums[:, rows], int(some.start == 0), walk.tags.part(rows, some)
                for stage in sweep:
                    pass_over(Pairs(tile, own, stage, fresh, None, None, *walk.options, tags))
    finish(Finish(sums, loss, kept, totals, args.loss, args.scale, args.alpha, args.mean))
    return loss, kept, totals


def _gradients(args: BackwardArguments) -> tuple[Layout, ...]:
    """Of the embeddings, the candidates and the temperature. One that is not needed is empty."""
    x, candidates, heat = args[1:4]
    shapes = x.shape, candidates.shape if args.to_candidates else (0,), () if heat else (0,)
    dtypes = x.dtype, (candidates or x).dtype, args.kept.dtype
    return tuple(dense(shape, dtype, x.device) for shape, dtype in zip(shapes, dtypes))


def _backward(args: BackwardArguments) -> tuple[Tensor, ...]:
    walk, kept, grad = _TileLoop(args), args.kept[None], args.grad.detach()
    x, candidates, heat = walk.x, walk.candidates, walk.options[1]
    layouts: Any = [layout_of(each) if isinstance(each, Tensor) else each for each in args]
    to_x, to_candidates, to_heat = results = [
        *map(allocate, _gradients(BackwardArguments(*layouts)))
    ]
    if not (walk.rows and walk.columns):
        return tuple(result.zero_() for result in results)
    to_rows = to_x if x.dtype == walk.dtype else torch.empty_like(to_x, dtype=walk.dtype)
    for units, some, block in walk.blocks():
        to_block: Any = (
            torch.empty_like(block) if args.to_candidates or candidates is None else None
        )
        for rows, tile in walk.tiles(units, some, block):
            tags = walk.tags.part(rows, some)
            pass_over(
                Pairs(tile, kept[:, rows], "weights", 0, grad, args.totals, *walk.options, tags)
            )
            to_rows[rows].addmm_(tile, block, beta=int(some.start > 0))
            if to_block is not None:
                to_block.addmm_(tile.T, units[rows], beta=int(rows.start > 0))
        if candidates is None:
            to_rows[some].add_(to_block)
        elif to_block is not None:
            pull_back(
                UnitGradient(candidates[some], to_block, to_candidates[some], None, None, 1.0)
            )
    along = None if heat is None else walk.buffer.new_empty(walk.rows)
    pull_back(UnitGradient(x, to_rows, to_x, heat, along, 1.0 + (candidates is None)))
    return to_x, to_candidates, to_heat if along is None else along.sum()


def _differentiate(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    (x, candidates, heat), options, given, extras = args[:3], args[3:7], args[8:13], args[13:]
    wanted = candidates is not None and candidates.requires_grad
    if not torch.is_grad_enabled():  # no second derivative will be asked for
        x, candidates, heat = (each if each is None else each.detach() for each in args[:3])
    grads = _pair_loss_backward(grad, x, candidates, heat, *extras, *options, wanted, *given)
    return grads[0], grads[1] if wanted else None, None if heat is None else grads[2]


def _no_second_derivative(*_: Any) -> None:
    raise NotImplementedError("the pair losses of tritonops have no second derivative")


_INPUTS, _NUMBERS = (
    "Tensor embeddings, Tensor? candidates, Tensor? temperature",
    ("scale", "alpha", "base"),
)
pair_loss = Operator(
    f"_pair_loss({_INPUTS}, {_OPTIONS}, bool mean, {LABELS}) -> (Tensor, Tensor, Tensor)",
    result=_results,
    reference=_forward,
    plan=None,
    check_values=lambda args: args.given.check_values(),
    gradient=Gradient(_differentiate, keeps_values=True, constants=Labels._fields, extras=True),
    per_call=_NUMBERS,
    arguments=ending_in(Arguments, Labels),
).call
_pair_loss_backward = Operator(
    f"_pair_loss_backward(Tensor grad, {_INPUTS}, Tensor kept, Tensor totals, {_OPTIONS}, "
    f"bool to_candidates, {LABELS}) -> (Tensor, Tensor, Tensor)",
    result=_gradients,
    reference=_backward,
    plan=None,
    gradient=Gradient(
        _no_second_derivative, keeps_values=True, constants=("kept", "totals", *Labels._fields)
    ),
    per_call=_NUMBERS,
    arguments=ending_in(BackwardArguments, Labels),
).call
