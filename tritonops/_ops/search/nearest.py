"""nearest: its checks, its walk over the tiles, and its registration."""

from itertools import product
from math import inf
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tritonops._core.checks import whole_number
from tritonops._core.layout import Layout, dense
from tritonops._ops.mining.labels import LABELS, TAGS, Labels, Tags
from tritonops._ops.search import nearest_in_torch as in_torch
from tritonops._ops.search import tiles
from tritonops._ops.search.nearest_kernel import MOST_K, Merge, plan_merge
from tritonops._ops.search.tiles import METRICS, check_choice, spans
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.library import Operator, step
from tritonops._runtime.schema import ending_in
from tritonops._runtime.upload import upload

AMONG = ("all", "same", "other")
TILE_ROWS = 1024
FEW_FEATURES = 16  # up to which a tile costs only its bytes, and may as well be float64


def nearest(
    queries: Any,
    candidates: Any = None,
    k: int = 1,
    *,
    metric: Literal["euclidean", "cosine", "dot"] = "euclidean",
    among: Literal["all", "same", "other"] = "all",
    labels: Any = None,
    candidate_labels: Any = None,
    ids: Any = None,
    candidate_ids: Any = None,
    ignore_label: int | None = None,
    progress: bool = False,
) -> tuple[Tensor, Tensor]:
    """The exact k nearest candidates of each query, in bounded memory. No gradient.

    The result equals brute force in float64, with ties to the lowest index, whatever TF32 or
    autocast are set to. A row with a NaN or an infinity has no neighbours and is no one's
    neighbour. A row of zeros has a cosine of 0 with everything. Two tables' columns are matched by
    name.

    `labels`, `candidate_labels`, `ids`, `candidate_ids` and `ignore_label` are as in
    `mine_triplets`. A candidate with the query's id is left out, unless its label differs.

    Args:
        queries: `(N, D)` integers or floats, as a tensor or an array.
        candidates: `(M, D)`. They may stay on the host or in a mapped file while the queries are on
            a GPU. Without them, each query is compared with the other queries.
        k: The number of neighbours. Above 1,024 a GPU selects them with torch's sort, which is
            slower.
        metric: `"euclidean"`, `"cosine"` for 1 minus the cosine, or `"dot"` for minus the product.
        among: Search `"all"` candidates, those with the `"same"` label, or those with an `"other"`.
        progress: Whether to show a progress bar.

    Returns:
        `(distances, indices)` of shape `(N, k)`, nearest first. Missing neighbours are at infinity,
        with index -1. Distances are float32, or float64 if an input is.

    Examples:
        >>> points = torch.tensor([[0.0], [1.0], [3.0]])
        >>> tritonops.nearest(points, labels=[5, 5, 8], among="other")[1].tolist()
        [[2], [2], [1]]
    """
    check_choice("metric", metric, METRICS)
    check_choice("among", among, AMONG)
    given = Labels(labels, candidate_labels, ids, candidate_ids, ignore_label)
    queries, candidates, given = tiles.taken(queries, candidates, given)
    k = k if isinstance(k, torch.SymInt) else whole_number("k", k, 0)
    return _nearest(queries, candidates, k, metric, among, bool(progress), *given)


class Arguments(NamedTuple):
    queries: Any
    candidates: Any
    k: int
    metric: str
    among: str
    progress: bool
    given: Labels


def _results(args: Arguments) -> tuple[Layout, ...]:
    check_choice("metric", args.metric, METRICS)
    check_choice("among", args.among, AMONG)
    tiles.check_pairs("queries", args.queries, args.candidates, args.given)
    if args.among != "all" and args.given.labels is None:
        raise ValueError(f"among is {args.among!r}, and there are no labels; give labels")
    shape, dtypes = (args.queries.shape[0], args.k), (tiles.number_type(*args[:2]), torch.int64)
    return tuple(dense(shape, dtype, args.queries.device) for dtype in dtypes)


def _factor(x: Tensor, centre: Tensor, metric: str, is_query: bool) -> Tensor:
    """Rows such that a query's times a candidate's is at most their distance, despite rounding.

    Two more columns add each side's own term: its share of the distance, less that of the error.
    """
    features, limits = x.shape[1], torch.finfo(centre.dtype)
    out = centre.new_empty(len(x), features + (2 if x.is_cpu else -(features + 2) % 4 + 2))
    body, own = out[:, :features], out[:, features + is_query]
    torch.sub(x, centre, out=body) if x.dtype == out.dtype else body.copy_(x).sub_(centre)
    norm = torch.linalg.vector_norm(body, dim=1)
    error, tiny = (features + 16) * 2 * limits.eps, limits.tiny**0.5
    if centre.dtype == torch.float32 and _rounds_products(x.device):
        error += 2**-6
    if metric == "cosine":
        body /= norm.clamp_min(tiny)[:, None]
    term = {"euclidean": (1 - error), "dot": -error}.get(metric)
    out[:, features:] = 0
    out[:, features + 1 - is_query] = 1
    own.copy_(norm.square() * term - 2**20 * limits.tiny) if term else own.fill_(0.5 - error)
    odd = ~(norm < (limits.max / 64) ** 0.5) | (norm < 2**16 * tiny) & (metric == "cosine")
    if not (
        tiles.on_cpu_path(x) and not odd.any()
    ):  # squares that overflow or vanish bound nothing
        body.masked_fill_(odd[:, None], 0)
        peak = (x if x.is_floating_point() else x.float()).abs().amax(1)
        special = torch.full_like(norm, -inf).where(peak < inf, limits.max / 2)
        own.copy_(special.where(odd & ((peak != 0) | (metric != "cosine")), own))
    if is_query:
        body *= -2 if metric == "euclidean" else -1
    return out


def _rounds_products(device: torch.device) -> bool:
    """Whether torch may multiply float32 matrices in TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


def _tile(n: int, k: int, panel: int, dtype: torch.dtype, on_cpu: bool) -> tuple[int, int]:
    """Its rows and columns. The CPU's stays in cache, and is wider for a larger k."""
    most, height = tiles.TILE * 4 // dtype.itemsize, min(n, panel, TILE_ROWS)
    if on_cpu:
        most, height = most // 4, min(height, max(2**14 // k, 128))
    return height, min(tiles.whole_vectors(most // height), panel)


def _search(args: Arguments) -> tuple[Tensor, Tensor]:
    queries, k, metric = args.queries.detach(), args.k, args.metric
    candidates = queries if args.candidates is None else args.candidates.detach()
    (n, features), m, result = queries.shape, len(candidates), tiles.number_type(*args[:2])
    distances = queries.new_full((n, k), inf, dtype=torch.float64)
    indices = queries.new_full((n, k), -1, dtype=torch.int64)
    if not (n and m and k):
        return distances.to(result), indices
    # Single precision could not tell apart the points of a cluster that lies far from the others.
    dtype, on_cpu = (
        torch.float64 if features <= FEW_FEATURES else result,
        tiles.on_cpu_path(queries),
    )
    panel, tags = tiles.panel_rows(features), args.given.tags(args.candidates is None)
    height, width = _tile(n, k, panel, dtype, on_cpu)
    buffer = queries.new_empty(height * min(width, m), dtype=dtype)
    merge = in_torch.merge_on_cpu if on_cpu else in_torch.merge if k > MOST_K else _merge
    never, among = torch.finfo(dtype).max / 4, args.among
    panels = list(product(spans(0, n, panel), spans(0, m, panel)))
    for rows, some in tiles.with_progress(panels, args.progress):
        if some.start == 0:
            centre = tiles.centre_of(queries[rows]).to(dtype) * (metric == "euclidean")
            left = _factor(queries[rows], centre, metric, True).split(height)
        held = upload(candidates[some], queries.device, "candidates")
        right = _factor(held, centre, metric, False).split(width)
        for columns, block, across in zip(
            spans(some.start, some.stop, width), held.split(width), right
        ):
            for part, down in zip(spans(rows.start, rows.stop, height), left):
                tile = torch.mm(down, across.T, out=tiles.tile_in(buffer, part, columns))
                tensors = tile, queries[part], block, distances[part], indices[part]
                merge(
                    Merge(*tensors, columns.start, never, metric, among, tags.part(part, columns))
                )
    if metric != "dot":
        distances = distances.sqrt_() if metric == "euclidean" else distances.clamp_min_(0)
    return distances.to(result), indices


_merge = step(
    "merge(Tensor bounds, Tensor queries, Tensor candidates, Tensor distances, Tensor indices, "
    f"int first, float never, str metric, str among, {TAGS})",
    in_torch.merge,
    plan_merge,
    ending_in(Merge, Tags),
    per_call=["first", "diagonal"],
)
_nearest = Operator(
    "nearest(Tensor queries, Tensor? candidates=None, SymInt k=1, str metric='euclidean', "
    f"str among='all', bool progress=False, {LABELS}) -> (Tensor, Tensor)",
    result=_results,
    reference=_search,
    plan=None,
    check_values=lambda args: args.given.check_values(),
    gradient=NO_GRADIENT,
    arguments=ending_in(Arguments, Labels),
    across_devices=True,
).call
