"""topk, search, metrics and losses: whole calls, and for the audit their kernels on one tile."""

from functools import partial
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32
from torch.testing import assert_close

import tritonops
from perf.case import Case, Sizes, Workload, random_data
from perf.workloads.mining import with_masks
from tritonops._ops.losses import steps, triplet, units
from tritonops._ops.mining.labels import Labels
from tritonops._ops.search import metrics, nearest, nearest_in_torch, ranks_in_torch
from tritonops._ops.search.nearest_kernel import Merge
from tritonops._ops.search.ranks_kernel import Ranking
from tritonops._runtime.launch import hardware

FEATURES, PER_LABEL = 128, 4


def topk(dtype: torch.dtype, size: int, k: int, n: int, device: torch.device) -> Case:
    x = torch.randn(n, size, device=device).to(dtype)
    return Case(
        lambda: tritonops.topk(x, k),
        lambda: x.topk(k),
        [x],
        verify=lambda ours: assert_close(x.gather(1, ours[1]), x.topk(k).values, rtol=0, atol=0),
    )


def labelled(n: int, device: torch.device, spread: float = 1.4) -> tuple[Tensor, Tensor]:
    labels, centres = (
        torch.randperm(n, device=device) // PER_LABEL,
        torch.randn(n, FEATURES, device=device),
    )
    return centres[labels] + spread * torch.randn_like(centres), labels


def search(n: int, device: torch.device) -> Case:
    queries, pool = labelled(n, device)[0], labelled(256 * n, device)[0]

    def usual() -> tuple[Tensor, ...]:
        return torch.cdist(queries, pool).topk(10, largest=False)

    return Case(
        lambda: tritonops.nearest(queries, pool, 10),
        usual,
        [queries, pool],
        verify=lambda ours: assert_close(ours[0], usual()[0], rtol=1e-4, atol=0),
    )


def mean_average_precision(n: int, device: torch.device) -> Case:
    x, labels = labelled(n, device)

    def usual() -> Tensor:
        order = torch.cdist(x, x).argsort(1)[:, 1:]
        hits, ranks = labels[order] == labels[:, None], torch.arange(1, n, device=device)
        return ((hits * hits.cumsum(1) / ranks).sum(1) / hits.sum(1)).mean()

    return Case(
        lambda: tritonops.retrieval_metrics(x, labels)["map"],
        usual,
        [x, labels],
        verify=lambda ours: assert_close(ours, usual(), rtol=1e-3, atol=0),
    )


def in_closed_form(name: str, x: Tensor, labels: Tensor, *others: Tensor) -> Tensor:
    """The loss as one writes it in torch, for a batch in which every row has a positive."""
    x = F.normalize(x)
    s, same = (
        x @ (F.normalize(others[0]) if others else x).T,
        labels[:, None] == (others or [labels])[-1],
    )
    positive = same if others else same & ~torch.eye(len(x), dtype=torch.bool, device=x.device)
    if name == "supcon":
        logs = s / 0.1 - (s / 0.1).where(positive | ~same, -inf).logsumexp(1, True)
        return -(logs.where(positive, 0).sum(1) / positive.sum(1)).mean()
    if name == "info_nce":
        gaps = (s / 0.07).where(~same, -inf).logsumexp(1, True) - s / 0.07
        return F.softplus(gaps).where(positive, 0).sum() / positive.sum()
    if name == "multi_similarity":
        pull, push = (1 - 2 * s).where(positive, -inf), (50 * s - 25).where(~same, -inf)
        return (F.softplus(pull.logsumexp(1)) / 2 + F.softplus(push.logsumexp(1)) / 50).mean()
    near, far, _ = with_masks(-s.detach(), positive, ~same)
    return F.triplet_margin_loss(x, x[near], x[far], 0.2, eps=0)


def loss(name: str, queue: int, n: int, device: torch.device) -> Case:
    """Forward and backward."""
    (x, labels), others = labelled(n, device), labelled(queue * n, device) if queue else ()

    def with_gradient(function: object) -> tuple[Tensor, ...]:
        return torch.func.grad_and_value(function)(x, labels, *others)

    def ours() -> tuple[Tensor, ...]:
        leaf = x.detach().requires_grad_()
        value = getattr(tritonops.losses, name)(leaf, labels, *others)
        return *torch.autograd.grad(value, leaf), value.detach()

    usual = partial(with_gradient, partial(in_closed_form, name))
    return Case(ours, lambda: usual(), [x, labels, *others], exact=False)


def on_a_tile(
    kernel: object, in_torch: object, make: object, regions: list[Tensor], out: Tensor
) -> Case:
    """`make` gives a step's arguments, and `out` is what the step writes."""
    before = out.clone()

    def verify(_: None) -> None:
        ours = out.clone()
        out.copy_(before)
        in_torch(make)
        assert_close(ours, out, rtol=1e-4, atol=1e-5)

    return Case(
        lambda: kernel(make), lambda: in_torch(make), regions, verify=verify, compiles=False
    )


def nearest_tile(n: int, device: torch.device) -> Case:
    """The 32nd tile of a search: a row's list already holds the best of 31."""
    queries, pool = labelled(n, device)[0], labelled(8192, device)[0]
    bounds = torch.cdist(queries, pool) ** 2 * 0.9999
    kept = (
        bounds.amin(1, True).double().expand(-1, 10)
        * torch.linspace(0.8, 1, 10, device=device)
        * 0.97
    )
    lists = kept.contiguous(), torch.zeros(n, 10, dtype=torch.int64, device=device)
    lists[0][::3, -1] /= 0.96  # a third of the rows gain a neighbour
    args = Merge(
        bounds, queries, pool, *lists, 10, 1e37, "euclidean", "all", Labels(*[None] * 5).tags(False)
    )
    in_torch = lambda args: nearest_in_torch.merge(args._replace(bounds=bounds.clone()))  # noqa: E731
    return on_a_tile(nearest._merge, in_torch, args, [bounds], lists[0])


def ranks_tile(n: int, device: torch.device) -> Case:
    x, labels = labelled(60_000, device)
    distances, scores = torch.cdist(x[:n], x).double(), x.new_zeros(n, 5).double()
    tags = Labels(labels, *[None] * 4).tags(True).part(slice(0, n), slice(0, len(x)))
    args = Ranking(distances, scores[:, 0].clone(), scores, 0.0, tags)
    return on_a_tile(metrics._rank, ranks_in_torch.rank, args, [distances, labels], scores)


def loss_tile(name: str, stage: str, n: int, device: torch.device) -> Case:
    tile, labels = (
        random_data(device, float32, n, 2048),
        torch.randperm(2048, device=device) // PER_LABEL,
    )
    splits = steps.splits_for(n, 2048, hardware(device).multiprocessors) if stage == "sums" else 1
    sums, one = tile.new_ones(splits, n, 4), tile.new_ones(3)
    tags = Labels(labels, *[None] * 4).tags(True).part(slice(0, n), slice(0, 2048))
    args = steps.Pairs(tile, sums, stage, 1, one[0], one, name, None, 10.0, 2.0, 0.0, tags)
    if stage == "weights":
        return on_a_tile(steps.pass_over, steps._pairs_in_torch, args, [tile, tile, labels], tile)

    def verify(_: None) -> None:
        ours = sums[..., 0].logsumexp(0)
        steps._pairs_in_torch(args)
        assert_close(ours, sums[0, :, 0])

    calls = partial(steps.pass_over, args), partial(steps._pairs_in_torch, args)
    return Case(*calls, [tile, labels], verify=verify, compiles=False)


def unit_rows(n: int, device: torch.device) -> Case:
    x, out = (random_data(device, float32, n, 512) for _ in range(2))
    return on_a_tile(units.to_units, units._units_in_torch, units.Units([x], [out]), [x, out], out)


def pulled_back(n: int, device: torch.device) -> Case:
    x, grad, out = matrices = [random_data(device, float32, n, 512) for _ in range(3)]
    args = units.UnitGradient(x, grad, out, None, None, 1.0)
    return on_a_tile(units.pull_back, units._pull_back_in_torch, args, matrices, out)


def margins(n: int, device: torch.device) -> Case:
    x, slopes = random_data(device, float32, n, 512), random_data(device, float32, 3, n, 512)
    picks = torch.stack([torch.randperm(n, device=device) for _ in range(2)])
    outs = x.new_empty(n, 4), picks.clone(), slopes
    args = triplet.Margins(x, x, *picks, picks[0] >= 0, *outs, 0.2)
    return on_a_tile(triplet._margins, triplet._margins_in_torch, args, [x, x, x, slopes], slopes)


BATCH, TILE, ROWS = Sizes(8, 8, 256, 4096), Sizes(4, 256, 256, 2048), Sizes(4, 128, 256, 16384)
PAIR_LOSSES = ("supcon", "info_nce", "multi_similarity")
# fmt: off
WORKLOADS = [
    Workload("topk-vocabulary", "50 of (n, 128256) bf16", Sizes(1, 4, 1, 256),
             partial(topk, bfloat16, 128_256, 50), 2, bits=(128, 0)),
    Workload("topk-256", "256 of (n, 262144) f32", Sizes(1, 2, 4, 256),
             partial(topk, float32, 262_144, 256), 2, bits=(128, 0)),
    Workload("topk-experts", "8 of (n, 128) f32", Sizes(8, 256, 256, 16384),
             partial(topk, float32, 128, 8), bits=(32, 0)),
    Workload("nearest", f"10 for n of 256 n, {FEATURES} wide", Sizes(2, 2, 64, 1024), search, 0),
    Workload("nearest-tile", "(n, 8192) f32", Sizes(4, 63, 64, 1024), nearest_tile, bits=(128, 0)),
    Workload("metrics", f"n rows of {FEATURES}, {PER_LABEL} a label", Sizes(8, 8, 1024, 16384),
             mean_average_precision, 0),
    Workload("metrics-tile", "(n, 60000) f64", Sizes(1, 4, 8, 139), ranks_tile, bits=(128, 0)),
    *(Workload(f"loss-{name}", f"n rows of {FEATURES}, forward and back", BATCH,
               partial(loss, name, 0), 0) for name in (*PAIR_LOSSES, "triplet")),
    Workload("loss-queue", "supcon of n rows against 256 n, forward and back", Sizes(4, 4, 32, 256),
             partial(loss, "supcon", 256), 0),
    *(Workload(f"loss-tile-{name}-{stage}", "(n, 2048) f32", TILE, partial(loss_tile, name, stage),
               bits=(128, 0)) for name in PAIR_LOSSES for stage in ("sums", "weights")),
    Workload("loss-tile-units", "(n, 512) f32", ROWS, unit_rows),
    Workload("loss-tile-pull-back", "(n, 512) f32", ROWS, pulled_back),
    Workload("loss-tile-margins", "(n, 512) f32", ROWS, margins),
]
# fmt: on
