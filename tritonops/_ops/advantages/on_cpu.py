"""The fast path for advantages on the CPU, in NumPy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonops._core.arrays import numpy_view
from tritonops._ops.advantages.reference import Rollout, estimate

_BLOCK_ELEMENTS = 2**14  # of steps that are worked on together, within the cache
_WIDE = 256  # from so many environments on, one step after another is the quicker way


@np.errstate(all="ignore")
def estimate_on_cpu(out: Tensor, target: Tensor, args: Rollout) -> None:
    *inputs, gamma, lam = args
    arrays = [numpy_view(x).reshape(len(out), -1) for x in (out, target, *inputs)]
    steps, envs = arrays[0].shape
    block, later = max(_BLOCK_ELEMENTS // envs, 1), 0
    for end in range(steps, 0, -block):
        later = _estimate_block(later, [x[max(end - block, 0) : end] for x in arrays], gamma, lam)
    if not np.isfinite(later).all():  # a product with 0 has let a NaN through
        out.copy_(estimate(args)[0])
        torch.add(out, args.value.detach(), out=target)


def _complement(flag: Any, dtype: Any) -> Any:
    """As the reference's, but bool unless `flag` is floating."""
    if flag.dtype.kind != "f":
        return np.logical_not(flag)
    return np.where((flag >= 0) & (flag < 1), np.subtract(1, flag, dtype=dtype), 0)


def _estimate_block(later: Any, arrays: list[Any], gamma: float, lam: float) -> Any:
    """From the advantages of the step after these, to those of their first."""
    advantage, carry, reward, value, next_value, terminated, truncated = arrays
    dtype = advantage.dtype
    going = _complement(terminated, dtype)
    np.multiply(next_value, gamma, advantage, dtype=dtype)
    advantage *= going
    advantage += reward
    advantage -= value
    np.multiply(going * _complement(truncated, dtype), gamma * lam, carry, dtype=dtype)
    advantage[-1] += carry[-1] * later
    if advantage.shape[1] >= _WIDE:
        for step in range(len(advantage) - 2, -1, -1):
            advantage[step] += carry[step] * advantage[step + 1]
    else:
        for taken in (2**k for k in range((len(advantage) - 1).bit_length())):
            advantage[:-taken] += carry[:-taken] * advantage[taken:]
            carry[:-taken] *= carry[taken:]
    np.add(advantage, value, carry)  # the targets take the carries' place
    return advantage[0]
