"""The operator under `InputTensor`: samples and batches joined, and converted on the way."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_alike
from tritonops._core.layout import Layout
from tritonops._ops.copy.strided import cast_gradient, castable
from tritonops._ops.images.gradient import for_tangents, recipe_gradient
from tritonops._ops.images.job import Job, Selection
from tritonops._ops.images.recipe import Recipe, decode_recipes
from tritonops._ops.images.reference import apply_recipe
from tritonops._ops.read.field import Dense
from tritonops._ops.read.plan import run_jobs
from tritonops._runtime.autograd import Gradient, ListedInput
from tritonops._runtime.call import Call
from tritonops._runtime.library import Operator, batch_first, refuse_batched

Layouts = Sequence[Layout]
Tensors = list[Tensor]


def _batches(items: Sequence[Any], sample_dims: int) -> list[Any]:
    return [item.unsqueeze(0) if len(item.shape) == sample_dims else item for item in items]


def _resizes(recipe: Recipe) -> bool:
    """Then the items may differ in size, and each takes its own way."""
    return recipe.convert is not None and recipe.convert.size is not None


def _result(items: Layouts, sample_dims: int, text: str, statistics: Any) -> Layout:
    check_alike("items", items, items[0].device, "items[0]")
    check_alike("statistics", statistics or (), items[0].device, "items[0]")
    for i, item in enumerate(items):
        if len(item.shape) not in (sample_dims, sample_dims + 1):
            raise ValueError(
                f"items[{i}] has shape {tuple(item.shape)}; with sample_dims={sample_dims} an item "
                f"has {sample_dims} dims, or {sample_dims + 1} for several samples"
            )
    batches, (recipe,) = _batches(items, sample_dims), decode_recipes(text, statistics, 1)
    count, samples = sum(x.shape[0] for x in batches), [tuple(x.shape[1:]) for x in batches]
    results: list[Layout] = []
    for i, (batch, sample) in enumerate(zip(batches, samples)):
        if fits := _resizes(recipe) or sample == samples[0]:
            results += Dense([batch]).results(count, recipe, f"items[{i}]")
        if not fits or results[i].shape != results[0].shape:
            raise ValueError(f"items[{i}] has samples of shape {sample}, but items[0] {samples[0]}")
    dtypes = dict.fromkeys(result.dtype for result in results)
    return results[0]._replace(dtype=reduce(torch.promote_types, dtypes))


def _reference(items: Tensors, sample_dims: int, text: str, statistics: Any) -> Tensor:
    batches, (recipe,) = _batches(items, sample_dims), decode_recipes(text, statistics, 1)
    if recipe.convert and len(batches) == 1:
        return Selection().read(batches[0], recipe)
    if _resizes(recipe) or any(batch.dtype != batches[0].dtype for batch in batches):
        batches, recipe = [Selection().read(batch, recipe) for batch in batches], Recipe()
    with torch.autocast(items[0].device.type, enabled=False):
        return apply_recipe(torch.cat(batches), recipe)


def _plan(
    call: Call, out: Layout, items: Layouts, sample_dims: int, text: str, statistics: Any
) -> None:
    (recipe,) = decode_recipes(text, statistics, 1)
    items = items if recipe.convert else [castable(call, item, out.dtype) for item in items]
    batches = _batches(items, sample_dims)
    starts = accumulate((batch.shape[0] for batch in batches), initial=0)
    parts = [out.narrow(0, start, batch.shape[0]) for start, batch in zip(starts, batches)]
    run_jobs(call, [Job(part, batch, recipe=recipe) for part, batch in zip(parts, batches)])


def _backward(
    grad: Tensor, items: list[ListedInput], sample_dims: int, text: str, statistics: Any
) -> list[Tensor | None]:
    batches = _batches([item.layout for item in items], sample_dims)
    (recipe,) = decode_recipes(text, statistics, 1)
    if not _resizes(recipe):
        widest = max(batches, key=lambda batch: batch.dtype.itemsize)
        grad, recipe = recipe_gradient(grad, widest, recipe), Recipe()
    pieces = grad.split_with_sizes([batch.shape[0] for batch in batches])
    return [
        cast_gradient(recipe_gradient(piece, batch, recipe), item.dtype).reshape(item.shape)
        if needed
        else None
        for piece, batch, (item, needed) in zip(pieces, batches, items)
    ]


def _forward(tangents: Tensors, _: Any, sample_dims: int, text: str, statistics: Any) -> Tensor:
    return join.call(tangents, sample_dims, *for_tangents(decode_recipes(text, statistics, 1)))


def _vmap(size: int, dims: Any, items: Tensors, sample_dims: int, *recipe: Any) -> Tensor:
    refuse_batched("a Convert's mean or std", dims[3:])
    items = [batch_first(item, dim, size) for item, dim in zip(items, dims[0])]
    # (samples, size, ...) for each item, so that one join serves the whole batch
    items = [x if x.dim() == sample_dims + 1 else x.transpose(0, 1).flatten(0, 1) for x in items]
    return join.call(items, sample_dims, *recipe).unflatten(0, (-1, size)).transpose(0, 1)


join = Operator(
    '_batch_samples(Tensor[] items, int sample_dims, str convert="", Tensor[]? statistics=None)'
    " -> Tensor",
    result=_result,
    reference=_reference,
    plan=_plan,
    gradient=Gradient(_backward, _forward),
    vmap=_vmap,
)
