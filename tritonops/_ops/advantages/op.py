"""gae: its checks, and its registration."""

from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import bounded, check_plain_numbers
from tritonops._core.host import as_tensor
from tritonops._core.layout import Layout, dense
from tritonops._ops.advantages.kernel import plan_advantages
from tritonops._ops.advantages.on_cpu import estimate_on_cpu
from tritonops._ops.advantages.reference import Rollout, estimate
from tritonops._runtime.autograd import NO_GRADIENT
from tritonops._runtime.call import Call
from tritonops._runtime.executor import MISS
from tritonops._runtime.library import Operator, batch_first
from tritonops._runtime.upload import upload_all

_NAMES = ("reward", "value", "next_value", "terminated", "truncated")


def gae(
    reward: Any,
    value: Any,
    next_value: Any,
    terminated: Any,
    truncated: Any,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation for a rollout, in one launch. No gradient.

    Args:
        reward: Of shape `(T, ...)`, with time first. The next four arguments have the same shape.
        value: The value of each step's observation.
        next_value: The value of the observation that the step led to, before any reset.
        terminated: True where the episode ended, so that neither `next_value` nor later steps
            count. A probability, as from a world model, weights both by `1 - terminated`.
        truncated: True where `next_value` counts but later steps do not. A probability weights
            later steps by `1 - truncated`.
        gamma: The discount, from 0 to 1.
        lam: From 0 for one-step errors to 1 for whole returns.

    Returns:
        `(advantage, target)`, where `target` is `advantage + value`. They are on the device of
        `value`, in float32, or in float64 if `value` is.

    Examples:
        >>> ones, zeros = torch.ones(3), torch.zeros(3)
        >>> tritonops.gae(ones, zeros, zeros, [False, True, False], zeros, 0.5, 1.0)[0]
        tensor([1.5000, 1.0000, 1.0000])
    """
    given = reward, value, next_value, terminated, truncated
    numbers = bounded("gamma", gamma, 1), bounded("lam", lam, 1)
    if (estimated := _attempt(*given, *numbers)) is not MISS:
        return estimated
    if any(isinstance(x, torch.fx.Proxy) for x in given):
        return _gae(*given, *numbers)
    tensors = [as_tensor(x, name).detach() for x, name in zip(given, _NAMES)]
    if not tensors[1].is_cpu:
        tensors = upload_all(tensors, tensors[1].device, "an argument of gae")
    return _gae(*tensors, *numbers)


def _results(args: Rollout) -> tuple[Layout, Layout]:
    reward, value = args.reward, args.value
    if not reward.shape:
        raise ValueError("reward is 0-dimensional; give the shape (steps, ...)")
    for name in _NAMES:
        x = getattr(args, name)
        check_plain_numbers(name, x.dtype)
        if tuple(x.shape) != tuple(reward.shape):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but reward has {tuple(reward.shape)}; give a "
                "number for each step"
            )
    dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
    return (dense(reward.shape, dtype, value.device),) * 2


def _on_cpu(call: Call, outs: Any, args: Rollout) -> Any:
    if not outs[0].numel or any(getattr(args, name).dtype == torch.bfloat16 for name in _NAMES):
        return None
    call.torch(estimate_on_cpu, *outs, args)
    return outs


def _vmap(size: int, dims: Any, args: Rollout) -> tuple[Tensor, ...]:
    *inputs, gamma, lam = args
    tensors = [batch_first(x, dim, size).transpose(0, 1) for x, dim in zip(inputs, dims)]
    return tuple(x.transpose(0, 1) for x in _gae(*tensors, gamma, lam))


_operator = Operator(
    f"gae({', '.join('Tensor ' + name for name in _NAMES)}, float gamma, float lam) "
    "-> (Tensor, Tensor)",
    result=_results,
    reference=estimate,
    plan=plan_advantages,
    on_cpu=_on_cpu,
    gradient=NO_GRADIENT,
    vmap=_vmap,
    per_call=["gamma", "lam"],
    arguments=Rollout,
)
_gae, _attempt = _operator.call, _operator.attempt
