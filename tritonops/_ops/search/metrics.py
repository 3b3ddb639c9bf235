"""retrieval_metrics: its checks, its walk over strips of whole rows, and its registration."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._core.layout import Layout, dense
from tritonops._ops.indexing import NARROW_LIMIT
from tritonops._ops.mining.labels import LABELS, TAGS, Labels, Tags
from tritonops._ops.search import ranks_in_torch as in_torch
from tritonops._ops.search import tiles
from tritonops._ops.search.ranks_kernel import Ranking, plan_ranks
from tritonops._ops.search.tiles import METRICS, check_choice, spans
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.library import Operator, step
from tritonops._runtime.schema import ending_in
from tritonops._runtime.upload import upload

NAMES = ("mrr", "r_precision", "map@r", "map")


def retrieval_metrics(
    queries: Any,
    labels: Any,
    candidates: Any = None,
    candidate_labels: Any = None,
    *,
    k: int | Sequence[int] = (1,),
    metric: Literal["euclidean", "cosine", "dot"] = "euclidean",
    ids: Any = None,
    candidate_ids: Any = None,
    ignore_label: int | None = None,
    progress: bool = False,
) -> dict[str, Tensor]:
    """Recall@k, MRR, R-precision, MAP and MAP@R, in bounded memory. No gradient.

    Candidates are ranked by the rules of `nearest`. A match is a candidate with the query's label,
    and R is the number of matches. Queries without a match are left out; if all are, every metric
    is NaN. A match whose distance is not finite is never found.

    `queries`, `candidates`, `metric` and `progress` are as in `nearest`. `labels`,
    `candidate_labels`, `ids`, `candidate_ids` and `ignore_label` are as in `mine_triplets`. A
    candidate with the query's label and id is not ranked.

    Args:
        k: The cut-offs for recall.

    Returns:
        A dict of 0-d float32 tensors. `"recall@K"` is the fraction of queries with a match in their
        first K, and `"mrr"` the mean reciprocal rank of the first match. `"r_precision"` is the
        fraction of matches in the first R. `"map"` is the mean average precision, and `"map@r"`
        counts matches beyond rank R as 0. (The op in `torch.ops` returns them as one vector.)

    Examples:
        >>> points = torch.tensor([[0.0], [1.0], [2.5], [9.0]])
        >>> tritonops.retrieval_metrics(points, [5, 5, 8, 8])["recall@1"]
        tensor(0.7500)
    """
    check_choice("metric", metric, METRICS)
    cutoffs = [whole_number("k", each, 1) for each in (k if isinstance(k, Iterable) else [k])]
    given = Labels(labels, candidate_labels, ids, candidate_ids, ignore_label)
    queries, candidates, given = tiles.taken(queries, candidates, given)
    values = _metrics(queries, candidates, cutoffs, metric, bool(progress), *given)
    names = [*(f"recall@{each}" for each in cutoffs), *NAMES]
    return {name: values[i] for i, name in enumerate(names)}


class Arguments(NamedTuple):
    queries: Any
    candidates: Any
    k: Sequence[int]
    metric: str
    progress: bool
    given: Labels


def _result(args: Arguments) -> Layout:
    check_choice("metric", args.metric, METRICS)
    if args.given.labels is None:
        raise TypeError("labels is None; give one number for each query")
    tiles.check_pairs("queries", args.queries, args.candidates, args.given)
    if (count := (args.candidates or args.queries).shape[0]) >= NARROW_LIMIT // 2:
        raise ValueError(f"there are {count} candidates; give fewer than a billion")
    return dense([len(args.k) + len(NAMES)], torch.float32, args.queries.device)


def _factor(x: Tensor, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows in float64, and their norms."""
    x = x.to(torch.float64, copy=True)
    return x, torch.linalg.vector_norm(x if centre is None else x.sub_(centre), dim=1)


def _score(args: Arguments) -> Tensor:
    queries, metric = args.queries.detach(), args.metric
    candidates = queries if args.candidates is None else args.candidates.detach()
    (n, features), m, tags = (
        queries.shape,
        len(candidates),
        args.given.tags(args.candidates is None),
    )
    panel = tiles.panel_rows(features)
    height = max(min(tiles.TILE // max(m, 1), panel, n), 1)
    buffer = queries.new_empty(height * m, dtype=torch.float64)
    scores, rank = (
        buffer.new_zeros(n, 5),
        in_torch.rank_on_cpu if tiles.on_cpu_path(buffer) else _rank,
    )
    centre = tiles.centre_of(queries) if n and metric == "euclidean" else None
    # A product's rounding depends on a column's place, so equal candidates are only nearly tied.
    relative = 2.0**-49 * features**0.5
    kept: dict[int, tuple[Tensor, Tensor]] = {}  # the first few panels serve every strip
    for rows in tiles.with_progress(spans(0, n if m else 0, height), args.progress):
        strip, (left, own) = (
            tiles.tile_in(buffer, rows, slice(0, m)),
            _factor(queries[rows], centre),
        )
        longest = own.new_zeros(())
        for some in spans(0, m, panel):
            if some.start not in kept:
                held = _factor(upload(candidates[some], queries.device, "candidates"), centre)
            right, norms = kept.get(some.start) or held
            if some.stop <= 4 * panel:
                kept[some.start] = right, norms
            tile = strip[:, some]
            if metric == "euclidean":  # less the query's own square, which changes no order
                torch.addmm(norms.square(), left, right.T, alpha=-2, out=tile)
            else:
                torch.mm(-left, right.T, out=tile)
            if metric == "cosine":  # dividing last keeps the ties of whole numbers
                tile /= norms.where(norms != 0, 1)
            elif metric == "dot":
                longest = longest.maximum(norms.nan_to_num(0, 0).max())
        noise = (
            relative * own * (own if metric == "euclidean" else longest if metric == "dot" else 1)
        )
        rank(Ranking(strip, noise, scores[rows], relative, tags.part(rows, slice(0, m))))
    found = [(scores[:, 1:2] * (each + 0.5) > 1) for each in args.k]
    return (torch.cat([*found, scores[:, 1:]], 1).sum(0) / scores[:, 0].count_nonzero()).float()


_rank = step(
    f"rank(Tensor distances, Tensor noise, Tensor scores, float relative, {TAGS})",
    in_torch.rank,
    plan_ranks,
    ending_in(Ranking, Tags),
    per_call=["relative", "diagonal"],
)
_metrics = Operator(
    "retrieval_metrics(Tensor queries, Tensor? candidates=None, int[] k=[1], "
    f"str metric='euclidean', bool progress=False, {LABELS}) -> Tensor",
    result=_result,
    reference=_score,
    plan=None,
    check_values=lambda args: args.given.check_values(),
    gradient=NO_GRADIENT,
    arguments=ending_in(Arguments, Labels),
    across_devices=True,
).call
