"""Advantages in plain torch.

A step's advantage is its error, plus its `carry` times the next step's advantage. Two such steps
make one of the same form, so doubling the steps that each has taken in ends after log2(T) rounds.
"""

import torch
from torch import Tensor


def estimate(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
    reward, value, next_value = (x.detach().to(dtype) for x in (reward, value, next_value))
    advantage = reward + gamma * next_value.masked_fill(terminated.bool(), 0) - value
    carry = (~(terminated.bool() | truncated.bool())).to(dtype) * (gamma * lam)
    taken = 1
    while taken < len(advantage):
        early = carry[:-taken]
        later = (early * advantage[taken:]).where(early != 0, 0)  # a NaN stays in its episode
        advantage = torch.cat([advantage[:-taken] + later, advantage[-taken:]])
        carry = torch.cat([early * carry[taken:], carry[-taken:]])
        taken *= 2
    return advantage, advantage + value
