"""Mining triplets: against a memory of embeddings, and within one batch."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

import tritonops
from perf.case import Case, Sizes, Workload, random_data

MEMORY, IDENTITIES, PER_LABEL, WIDTH = 65_536, 2756, 4, 128


def with_masks(
    distances: Tensor, positives: Tensor, negatives: Tensor, mode: str = "hard"
) -> tuple[Tensor, Tensor, Tensor]:
    """The usual torch expression, for finite distances."""
    bound, positive = distances.where(positives, -inf).max(1)
    if mode == "semihard":
        beyond, nearest = distances.where(negatives & (distances > bound[:, None]), inf).min(1)
        negative = nearest.where(beyond < inf, distances.where(negatives, -inf).argmax(1))
    else:
        negative = distances.where(negatives, inf).argmin(1)
    valid = positives.any(1) & negatives.any(1)
    return positive * valid, negative * valid, valid


def memory(
    dtype: torch.dtype,
    n: int,
    device: torch.device,
    mode: str = "hard",
    ids: bool = False,
    transposed: bool = False,
) -> Case:
    shape = (MEMORY, n) if transposed else (n, MEMORY)
    distances = random_data(device, dtype, *shape)
    distances = distances.T if transposed else distances
    items = [torch.randint(8 * IDENTITIES, (size,), device=device) for size in (n, MEMORY)]
    labels = [each // 8 for each in items]
    options = {"ids": items[0], "candidate_ids": items[1]} if ids else {}

    def usual() -> tuple[Tensor, ...]:
        same = labels[0][:, None] == labels[1]
        positives = same & (items[0][:, None] != items[1]) if ids else same
        return with_masks(distances, positives, ~same, mode)

    return Case(
        lambda: tritonops.mine_triplets(distances, *labels, mode=mode, **options),
        usual,
        [distances, *labels, *options.values()],
    )


def batch(n: int, device: torch.device) -> Case:
    """From embeddings to triplets, since `BatchHardMiner` computes the distances itself."""
    embeddings = torch.nn.functional.normalize(random_data(device, float32, n, WIDTH))
    labels = torch.arange(n, device=device) // PER_LABEL

    def usual() -> tuple[Tensor, ...]:
        same = labels[:, None] == labels
        others = ~torch.eye(n, dtype=torch.bool, device=device)
        return with_masks(torch.cdist(embeddings, embeddings), same & others, ~same)

    def batch_hard_miner() -> Callable[[], Any]:
        from pytorch_metric_learning.distances import LpDistance
        from pytorch_metric_learning.miners import BatchHardMiner

        miner = BatchHardMiner(distance=LpDistance(normalize_embeddings=False))
        return lambda: miner(embeddings, labels)

    return Case(
        lambda: tritonops.mine_triplets(torch.cdist(embeddings, embeddings), labels),
        usual,
        [embeddings, labels],
        {"BatchHardMiner": batch_hard_miner},
    )


WORKLOADS = [
    Workload(
        f"mine-{name}", f"(n, {MEMORY}) {words}", Sizes(1, 256, 8, 256), build, 2, bits=(128, 0)
    )
    for name, words, build in (
        ("hard", "f32", partial(memory, float32)),
        ("f16", "f16", partial(memory, float16)),
        ("bf16", "bf16", partial(memory, bfloat16)),
        ("semihard", "f32", partial(memory, float32, mode="semihard")),
        ("ids", "f32, with ids", partial(memory, float32, ids=True)),
        ("transposed", "f32, transposed", partial(memory, float32, transposed=True)),
    )
]
WORKLOADS.append(
    Workload(
        "mine-batch",
        f"n embeddings of {WIDTH}, {PER_LABEL} a label, with their distances",
        Sizes(8, 8, 96, 1024),
        batch,
        launches=0,
    )
)
