"""Carrying out a planned `Call` step by step, for a call that may never come again.

Writing and compiling its code would cost several times as much as the plan did.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from tritonops._core.layout import Layout, allocate
from tritonops._core.symbols import value_of
from tritonops._runtime import internals
from tritonops._runtime.atomic import uninterrupted
from tritonops._runtime.backend import INTERPRETING
from tritonops._runtime.call import Call, Launch, Pointer, TorchStep
from tritonops._runtime.driver import launcher
from tritonops._runtime.interpreter import interpret
from tritonops._runtime.launch import Variant, announce, switched_to, watchers


def launcher_for(call: Call, variant: Variant) -> Callable[[int, Any], None]:
    """A function of the number of programs and the arguments, which makes one of the launches."""
    if INTERPRETING:
        return partial(interpret, variant)
    return launcher(variant, call.device, call.hardware.cuda_driver)


def launch_at_once(call: Call, variant: Variant) -> Callable[[int, Any], None]:
    """The same with all that goes around a launch, for one that no plan has."""
    launch, device = launcher_for(call, variant), call.device
    may_switch = device.type == "cuda" and torch.cuda.device_count() > 1

    def run(programs: int, arguments: Any) -> None:
        if watchers:
            announce((variant,), (programs,), device)
        if not may_switch:
            return launch(programs, arguments)
        with switched_to(device):
            launch(programs, arguments)

    return run


def carry_out(call: Call, inputs: Sequence[Tensor], written: list[Tensor], result: Any) -> Any:
    """Do what the code from `codegen.py` would do after its guards, and return the same."""
    tensors = [*inputs, *map(allocate, call.allocations)]
    results: dict[int, Any] = {}

    def value(item: Any) -> Any:
        if type(item) is Layout and item.tensor >= 0:
            return tensors[item.tensor]
        if type(item) is TorchStep:
            return results[item.number]
        if type(item) is Pointer:
            target = item.target
            return tensors[target.tensor].data_ptr() + value_of(target.offset) if target else 0
        if not isinstance(item, (list, tuple)):
            return value_of(item)
        items = [each if type(each) is int else value(each) for each in item]
        return getattr(item, "_make", type(item))(items)  # a named tuple has `_make`

    def launch_all(launches: list[Launch]) -> None:
        variants, grids, arguments = zip(*launches)
        launchers = [launcher_for(call, variant) for variant in variants]
        grids, arguments = value(grids), value(arguments)
        announce(variants, grids, call.device)
        with switched_to(call.device), uninterrupted() if written else nullcontext():
            for launch, programs, each in zip(launchers, grids, arguments):
                launch(programs, each)

    try:
        for check, args in call.checks:
            check(*value(args))
        internals.increment_version(written)
        for kind, group in groupby(call.steps, type):
            steps: list[Any] = list(group)
            if kind is Launch:
                launch_all(steps)
            else:
                for step in steps:
                    results[step.number] = step.function(*value(step.args))
        return value(result)
    finally:  # `value` refers to itself, and would hold these until a garbage collection
        tensors.clear()
        results.clear()
