"""Keeping alive the memory whose addresses a CUDA graph holds."""

import torch

_kept_for_good: dict[int, object] = {}


class GraphMemory:
    """Memory that a graph uses. Only graphs hold this, so a weak reference shows if any is left."""

    def __init__(self, *memory: object) -> None:
        self.memory = memory


def keep_for_graph(owner: object) -> None:
    """During a capture: hold `owner` until the graph is dropped or reset.

    Where torch cannot tie an object to a graph, as in 2.11, it is held until the process ends.
    """
    if hasattr(torch.cuda.CUDAGraph, "retain_object"):
        torch.cuda.CUDAGraph.get_currently_capturing_graph().retain_object(owner)
    else:
        _kept_for_good[id(owner)] = owner
