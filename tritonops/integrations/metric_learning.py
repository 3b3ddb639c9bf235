"""An adapter for pytorch-metric-learning. It does not import that library."""

import torch
from torch import Tensor

from tritonops._ops.search.nearest import nearest

__all__ = ["knn"]


def knn(
    query: Tensor, k: int, reference: Tensor, ref_includes_query: bool = False
) -> tuple[Tensor, Tensor]:
    """A `knn_func` for pytorch-metric-learning's `AccuracyCalculator`, in place of faiss.

    For the cosine, normalise the embeddings first. The calculator's default `kmeans_func` still
    needs faiss, for NMI and AMI.

    Args:
        query: Embeddings of shape `(N, D)`.
        k: The number of neighbours.
        reference: Embeddings of shape `(M, D)`.
        ref_includes_query: Whether its first N rows are the queries, which then skip themselves.

    Returns:
        The Euclidean distances and the indices that `nearest` gives.

    Examples:
        >>> from tritonops.integrations.metric_learning import knn
        >>> points = torch.tensor([[0.0], [1.0], [3.0]])
        >>> knn(points[:2], 1, points, True)[1].tolist()
        [[1], [0]]
    """
    if not ref_includes_query:
        return nearest(query, reference, k)
    ids = torch.arange(len(reference), device=query.device)
    return nearest(query, reference, k, ids=ids[: len(query)], candidate_ids=ids)
