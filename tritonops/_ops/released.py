"""Operators that programs exported by earlier releases call, as aliases of today's."""

from typing import Any

import torch

from tritonops._runtime.library import alias

_ops = torch.ops.tritonops


def _unmarked(text: str) -> str:
    """Release 0.2 put an "@" into the texts that were for the image kernel."""
    return text.replace("@", "")


@alias(
    "_gather_images(Tensor[] fields, Tensor order, SymInt start, SymInt count, "
    "Tensor[] statistics, Tensor? generator, str recipes) -> Tensor[]"
)
def _gather_images(fields: Any, order: Any, start: int, count: int, *recipe: Any) -> Any:
    statistics, generator, text = recipe[0] or None, recipe[1], _unmarked(recipe[2])
    if generator is None:  # only this one has a gradient
        return _ops.gather_rows(fields, order.narrow(0, start, count), text, statistics)
    return _ops._gather_span(fields, order, start, count, text, statistics, generator)


@alias("_batch_images(Tensor[] items, int sample_dims, Tensor[] statistics, str recipe) -> Tensor")
def _batch_images(items: Any, sample_dims: int, statistics: Any, text: str) -> Any:
    return _ops._batch_samples(items, sample_dims, _unmarked(text), statistics or None)


@alias(
    "_replay_read_images(Tensor[] stores, Tensor rows, Tensor generator, SymInt length, "
    "Tensor[]? statistics, int frames, int observations, str recipes, bool next_obs, "
    "str stacks) -> Tensor[]"
)
def _replay_read_images(stores: Any, rows: Any, generator: Any, length: int, *rest: Any) -> Any:
    statistics, frames, observations, text, next_obs, stacks = rest
    fields = frames, observations, _unmarked(text), next_obs, stacks
    return _ops._replay_read(stores, rows, *fields, statistics or None, generator, length)
