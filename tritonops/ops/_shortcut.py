"""Calling a one-tensor operator without the dispatcher, when the dispatcher would only pass it on.

A trip through the dispatcher into a Python kernel costs more than planning, allocating and
launching together. The short cut reads the same dispatch keys, and stands aside for anything else
that has a say: gradients, subclasses, lazy views, modes, transforms, tracing and the profiler.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

Function = Callable[..., Any]

# These keys let our operators fall through.
_SILENT: tuple[str, ...] = ("BackendSelect", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA")
_SILENT += ("AutocastCPU", "AutocastCUDA")
_TYPES = {
    "bool": [bool],
    "Optional[List[int]]": [list, type(None)],
    "Optional[ScalarType]": [torch.dtype, type(None)],
    "Optional[MemoryFormat]": [torch.memory_format, type(None)],
}


def with_shortcut(
    dispatch: Function, runners: dict[DispatchKey, Function], arguments: Sequence[Any]
) -> Function:
    """`dispatch`, or a quicker equal if the schema is one tensor and then plain options."""
    first, *options = (str(argument.real_type) for argument in arguments)
    if first != "Tensor" or not all(option in _TYPES for option in options):
        return dispatch
    choices: list[Any] = [[Tensor, torch.nn.Parameter], *(_TYPES[option] for option in options)]
    signatures = {types[: n + 1] for types in product(*choices) for n in range(len(types))}
    routes: dict[tuple[int, int], Function] = {}
    keys_of, thread_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
    overridden = torch._C._has_torch_function_unary

    def route(x: Tensor) -> Function:
        keys = keys_of(x) | thread_keys()
        for name in _SILENT:
            keys = keys.remove(getattr(DispatchKey, name))
        return runners.get(keys.highestPriorityTypeId(), dispatch)

    def call(*args: Any) -> Any:
        x = args[0]
        if (
            is_compiling()
            or tuple(map(type, args)) not in signatures
            or overridden(x)
            or (x.requires_grad and torch.is_grad_enabled())
            or forward_ad._current_level >= 0
            or profiler._is_profiler_enabled
        ):
            return dispatch(*args)
        state = (keys_of(x).raw_repr(), thread_keys().raw_repr())
        if state not in routes:
            routes[state] = route(x)
        return routes[state](*args)

    return call
