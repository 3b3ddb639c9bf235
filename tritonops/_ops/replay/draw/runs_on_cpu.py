"""Drawing by priority among the steps that start a whole window, as `runs_kernel.py` does."""

from typing import Any

import numpy as np

from tritonops._ops.replay.state import ADDED, Ledger, Sizes, upper_levels
from tritonops._ops.sampling.random import random_bits
from tritonops._ops.sampling.sum_tree import FAN, FRACTION_BITS
from tritonops._ops.sampling.sum_tree_on_cpu import HostTree
from tritonops._runtime.atomic import commit

Array = Any


def descend_to_old(ledger: Ledger[Array], sizes: Sizes, key: int, count: int, newest: int) -> Array:
    """Rows by priority, but none of so many `newest` steps of each environment. One must exist."""
    envs, steps, _, _, _, levels = sizes
    late = ledger.cursors[ADDED] - 1 - np.arange(newest)[:, None]
    rows = (late % steps * envs + np.arange(envs)).reshape(-1)
    all_leaves, upper = ledger.tree[: levels[1]].reshape(-1, FAN), upper_levels(levels)
    changed, place = np.unique(rows // FAN, return_inverse=True)
    masked = all_leaves[changed]
    masked[place, rows % FAN] = 0

    family = np.zeros(count, np.int64)
    if len(upper) > 1:
        sums = HostTree(ledger.tree[levels[1] :].copy(), upper)
        commit(sums.assign(changed, masked.sum(1)))
        family = sums.descend(key, count)
    place = changed[:-1].searchsorted(family)
    leaves = np.where((changed[place] == family)[:, None], masked[place], all_leaves[family])
    bits = random_bits(key, np.arange(1, count + 1) * len(upper) - 1) & (2**FRACTION_BITS - 1)
    running = leaves.cumsum(1)
    target = bits * 2.0**-FRACTION_BITS * running[:, -1]
    return family * FAN + (running > target[:, None]).argmax(1)
