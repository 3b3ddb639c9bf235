"""The kernel for advantages, which scans tiles of steps from the last, and its plan."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import triton
import triton.language as tl

from tritonops._core.dtypes import ELEMENTS
from tritonops._core.layout import Layout
from tritonops._ops.casts import to_number
from tritonops._ops.copy.spec import Constants
from tritonops._ops.copy.strided import plan_clone
from tritonops._ops.indexing import NARROW_LIMIT, ceil_div
from tritonops._runtime.call import Call, pointer

# Tiles of (steps, environments). Few environments get tall ones, since tiles wait for each other.
ONE, TALL, WIDE = (1024, 1), (256, 4), (32, 32)
FEW_ENVS = 512


@triton.jit
def _join(later_carry: tl.tensor, later: tl.tensor, carry: tl.tensor, error: tl.tensor) -> tl.tuple:
    """Two runs of steps as one. A NaN stays in its episode."""
    return later_carry * carry, tl.where(carry == 0, error, error + carry * later)


@triton.jit
def advantage_kernel(
    advantages: tl.tensor,
    targets: tl.tensor,
    inputs: tl.tuple,
    strides: tl.tuple,
    steps: tl.tensor,
    envs: tl.tensor,
    gamma: tl.tensor,
    lam: tl.tensor,
    KINDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program takes some environments through all steps."""
    dtype: tl.constexpr = advantages.dtype.element_ty
    env = tl.program_id(0).to(envs.dtype) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    line = tl.arange(0, ROWS)[:, None]
    after, left = tl.zeros((1, COLUMNS), dtype), steps
    while left > 0:
        step = left - 1 - line
        inside = (step >= 0) & (env < envs)
        numbers: tl.tuple = ()
        for i in tl.static_range(5):
            stored = tl.load(
                inputs[i] + step * strides[i][0] + env * strides[i][1], inside, other=0
            )
            numbers += (to_number(stored, KINDS[i]),)
        reward, value, next_value, terminated, truncated = numbers
        bootstrap = tl.where(terminated == 0, next_value.to(dtype), 0)
        error = reward.to(dtype) + gamma.to(dtype) * bootstrap - value.to(dtype)
        carry = tl.where((terminated == 0) & (truncated == 0), (gamma * lam).to(dtype), 0)
        carry, error = tl.associative_scan((carry, error), 0, _join)
        advantage = _join(carry, after, carry, error)[1]
        tl.store(advantages + step * envs + env, advantage, inside)
        tl.store(targets + step * envs + env, advantage + value.to(dtype), inside)
        after = tl.sum(tl.where(line == ROWS - 1, advantage, 0), 0, keep_dims=True)
        left -= ROWS


def _env_stride(x: Layout) -> int | None:
    """The stride of all dims but the first as one, if there is one."""
    dims = [(size, stride) for size, stride in zip(x.shape[1:], x.strides[1:]) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(dims)):
        return None
    return dims[-1][1] if dims else 0


def plan_advantages(call: Call, outs: Sequence[Layout], *args: Any) -> None:
    *inputs, gamma, lam = args
    if not outs[0].numel:
        return
    inputs = [plan_clone(call, x) if _env_stride(x) is None else x for x in inputs]
    steps = outs[0].shape[0]
    envs = outs[0].numel // steps
    rows, columns = ONE if envs == 1 else TALL if envs <= FEW_ENVS and steps > WIDE[0] else WIDE
    call.launch(
        advantage_kernel,
        ceil_div(envs, columns),
        warps=8,
        wide=any(x.span >= NARROW_LIMIT for x in (*inputs, outs[0])),
        loads_first=True,
        advantages=pointer(outs[0]),
        targets=pointer(outs[1]),
        inputs=tuple(map(pointer, inputs)),
        strides=tuple((x.strides[0], _env_stride(x)) for x in inputs),
        steps=steps,
        envs=envs,
        gamma=gamma,
        lam=lam,
        KINDS=Constants(tuple(ELEMENTS[x.dtype] for x in inputs)),
        ROWS=rows,
        COLUMNS=columns,
    )
