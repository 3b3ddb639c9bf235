"""Metric-learning losses that never hold the matrix of similarities.

All four normalise their rows, and return a 0-d tensor. They compute in float32, also under
autocast, or in float64 if an input is. Matrix products follow `torch.set_float32_matmul_precision`.
"""

from collections.abc import Callable
from math import inf
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tritonops._ops.losses.pairs import pair_loss
from tritonops._ops.losses.ranks import over_all_ranks
from tritonops._ops.losses.triplet import triplet_loss
from tritonops._ops.mining.labels import Labels
from tritonops._ops.mining.op import MODES
from tritonops._ops.search.tiles import check_choice
from tritonops._runtime.library import alias
from tritonops._runtime.upload import upload

__all__ = ["info_nce", "multi_similarity", "supcon", "triplet"]


def supcon(
    embeddings: Tensor,
    labels: Any,
    candidates: Tensor | None = None,
    candidate_labels: Any = None,
    *,
    temperature: float | Tensor = 0.1,
    ids: Any = None,
    candidate_ids: Any = None,
    ignore_label: int | None = None,
    across_ranks: bool = False,
) -> Tensor:
    """The supervised contrastive loss: cross-entropy over all candidates, for each positive.

    Args:
        embeddings: `(N, D)` floats, with D at most 65,536. A row that is not finite makes the loss
            NaN, so fill ignored rows with zeros.
        labels: N integers, as in `mine_triplets`.
        candidates: `(M, D)` rows to compare with, such as a queue. Without them, each row is
            compared with the other rows.
        candidate_labels: Their M labels.
        temperature: The divisor of the cosines. A tensor of one element gets a gradient, and makes
            the loss NaN unless it is above 0. In a CUDA graph, change such a tensor in place.
        ids: N integers that identify the items. A candidate with the row's label and id is left
            out, so a repeated row is not its own positive.
        candidate_ids: M ids. With `candidates`, give both kinds of ids or neither.
        ignore_label: Rows and candidates with this label are left out.
        across_ranks: Use the candidates of all ranks in the default process group, if there is one.
            Every rank gets the whole batch's loss, and DDP's average is its gradient. Labels and
            ids must mean the same on all ranks, and all must give equally many candidates: use
            `drop_last`, or pad with `ignore_label`.

    Returns:
        The mean over the rows that have a positive and at least one more candidate, or 0 if no row
        has a negative.

    Examples:
        >>> tritonops.losses.supcon(torch.eye(3), [5, 5, 8])
        tensor(0.6931)
    """
    given = Labels(labels, candidate_labels, ids, candidate_ids, ignore_label)
    return _run(_softmax("supcon", temperature), embeddings, candidates, given, across_ranks)


def info_nce(
    embeddings: Tensor,
    labels: Any,
    candidates: Tensor | None = None,
    candidate_labels: Any = None,
    *,
    temperature: float | Tensor = 0.07,
    ids: Any = None,
    candidate_ids: Any = None,
    ignore_label: int | None = None,
    across_ranks: bool = False,
) -> Tensor:
    """InfoNCE, or NT-Xent: cross-entropy of each positive against its row's negatives.

    `embeddings`, `labels`, `candidates`, `candidate_labels`, `temperature`, `ids`, `candidate_ids`,
    `ignore_label` and `across_ranks` are as in `supcon`.

    Returns:
        The mean over the positive pairs, or 0 if there are none.

    Examples:
        >>> tritonops.losses.info_nce(torch.eye(4), [5, 5, 8, 8])
        tensor(1.0986)
    """
    given = Labels(labels, candidate_labels, ids, candidate_ids, ignore_label)
    return _run(_softmax("info_nce", temperature), embeddings, candidates, given, across_ranks)


def multi_similarity(
    embeddings: Tensor,
    labels: Any,
    candidates: Tensor | None = None,
    candidate_labels: Any = None,
    *,
    alpha: float = 2,
    beta: float = 50,
    base: float = 0.5,
    ids: Any = None,
    candidate_ids: Any = None,
    ignore_label: int | None = None,
    across_ranks: bool = False,
) -> Tensor:
    """The multi-similarity loss: a soft maximum of how far pairs are on the wrong side of `base`.

    `embeddings`, `labels`, `candidates`, `candidate_labels`, `ids`, `candidate_ids`, `ignore_label`
    and `across_ranks` are as in `supcon`.

    Args:
        alpha: The sharpness of that maximum for positives.
        beta: Its sharpness for negatives.
        base: The cosine that positives should be above, and negatives below.

    Returns:
        The mean over all rows that are not ignored, or 0 if there are no candidates.

    Examples:
        >>> tritonops.losses.multi_similarity(torch.eye(2), [5, 5])
        tensor(0.6566)
    """
    numbers = _number("beta", beta), _number("alpha", alpha), _number("base", base, -inf)

    def loss(x: Tensor, others: Any, mean: bool, given: Labels) -> Any:
        return pair_loss(x, others, None, "multi_similarity", *numbers, mean, *given)

    given = Labels(labels, candidate_labels, ids, candidate_ids, ignore_label)
    return _run(loss, embeddings, candidates, given, across_ranks)


def triplet(
    embeddings: Tensor,
    labels: Any,
    candidates: Tensor | None = None,
    candidate_labels: Any = None,
    *,
    margin: float = 0.2,
    mode: Literal["hard", "semihard", "easy"] = "hard",
    ids: Any = None,
    candidate_ids: Any = None,
    ignore_label: int | None = None,
    across_ranks: bool = False,
) -> Tensor:
    """The triplet margin loss on Euclidean distances of unit vectors, with one triplet per row.

    `embeddings`, `labels`, `candidates`, `candidate_labels`, `ids`, `candidate_ids`, `ignore_label`
    and `across_ranks` are as in `supcon`.

    Args:
        margin: How much farther than the positive the negative should be.
        mode: How triplets are picked, as in `mine_triplets`.

    Returns:
        The mean over the rows that have a positive and a negative, or 0 if there are none.

    Examples:
        >>> tritonops.losses.triplet(torch.eye(3), [5, 5, 8])
        tensor(0.2000)
    """
    check_choice("mode", mode, MODES)
    margin = _number("margin", margin, -inf)

    def loss(x: Tensor, others: Any, mean: bool, given: Labels) -> Any:
        return triplet_loss(x, others, margin, mode, mean, *given)

    given = Labels(labels, candidate_labels, ids, candidate_ids, ignore_label)
    return _run(loss, embeddings, candidates, given, across_ranks)


def _number(name: str, value: Any, above: float = 0) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; give a number")
    if not above < float(value) < inf:
        raise ValueError(f"{name} is {value}; give a finite number" + " above 0" * (above == 0))
    return float(value)


def _softmax(name: str, temperature: Any) -> Callable[..., Any]:
    if isinstance(temperature, np.ndarray):  # as a NumPy scalar is to the compiler
        temperature = torch.as_tensor(temperature)
    learns = isinstance(temperature, Tensor)
    if not learns:
        temperature = _number("temperature", temperature)

    def loss(x: Tensor, others: Any, mean: bool, given: Labels) -> Any:
        heat, scale = None, 1.0
        if learns:
            heat = upload(temperature.squeeze(), x.device, "temperature")
        elif torch.compiler.is_dynamo_compiling():  # each new float would be compiled anew
            heat = x.new_ones((), dtype=torch.float64) * temperature
        else:
            scale = 1 / temperature
        return pair_loss(x, others, heat, name, scale, 0.0, 0.0, mean, *given)

    return loss


def _run(loss: Callable[..., Any], x: Any, others: Any, given: Labels, across_ranks: bool) -> Any:
    for name, each in (("embeddings", x), ("candidates", x if others is None else others)):
        if not isinstance(each, (Tensor, torch.fx.Proxy)):
            raise TypeError(f"{name} is a {type(each).__name__}; give a tensor")
    given = given.beside(x.device) if isinstance(x, Tensor) else given
    if across_ranks and dist.is_available() and dist.is_initialized():
        return over_all_ranks(loss, x, others, given)
    return loss(x, others, True, given)[0]


for _loss, _options in (
    (supcon, "float temperature=0.1"),
    (info_nce, "float temperature=0.07"),
    (multi_similarity, "float alpha=2., float beta=50., float base=0.5"),
    (triplet, "float margin=0.2, str mode='hard'"),
):
    alias(
        f"{_loss.__name__}(Tensor embeddings, Tensor labels, Tensor? candidates=None, "
        f"Tensor? candidate_labels=None, *, {_options}, Tensor? ids=None, "
        "Tensor? candidate_ids=None, int? ignore_label=None) -> Tensor"
    )(_loss)  # type: ignore[arg-type]
