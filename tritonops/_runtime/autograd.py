"""Recording an operator's gradient: backward, forward, and under `torch.func`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tritonops._core.layout import Layout, layout_of
from tritonops._runtime.backend import chosen_backend, run_on
from tritonops._runtime.internals import autograd as internals
from tritonops._runtime.schema import Parameter, map_tensors, tensors_in

Function = Callable[..., Any]
_SEQUENCES = frozenset({list, tuple})
LINEAR: Any = object()
NO_GRADIENT: Any = object()  # in place of a `Gradient`: the results never require grad


@dataclass(frozen=True)
class Gradient:
    """The derivatives of an operator. Each tensor gets one, but for the `constants` after them.

    Attributes:
        backward: Takes the result's gradient and then the operator's arguments. Returns the
            gradient of the differentiable one, or a list or tuple if there are several.
        forward: The same from the tangent, or a list of them, to the result's. `LINEAR` applies the
            operator itself. Without it, forward differentiation raises.
        keeps_values: Whether those two get the differentiable tensors, and the result as a last
            argument. Otherwise they get only their `Layout`s, which keep no memory alive.
        constants: The names of the tensor arguments that get no gradient.
        extras: Whether only the first of several results has a gradient. The others are then the
            last arguments of those two functions.
    """

    backward: Function
    forward: Function | None = None
    keeps_values: bool = False
    constants: tuple[str, ...] = ()
    extras: bool = False


class ListedInput(NamedTuple):
    """What `Gradient.backward` gets for each tensor of a list."""

    layout: Layout
    needs_grad: bool


def has_tangents(tensors: Sequence[Tensor]) -> bool:
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


class Recorder:
    """Runs an operator whose arguments need a gradient. `proceed` computes its values."""

    def __init__(
        self, schema: str, op: Function, gradient: Gradient | None, parameters: Sequence[Parameter]
    ) -> None:
        name, self._gives_list = schema.partition("(")[0], schema.endswith("[]")
        self._writes = any(parameter.written for parameter in parameters)
        if gradient is None and not self._writes:
            raise TypeError(f"{name} needs gradient=Gradient(...), or gradient=NO_GRADIENT")
        self._name, self._op = name, op
        self.gradient = gradient = None if gradient is NO_GRADIENT else gradient
        tensors = [parameter for parameter in parameters if parameter.role == "tensor"]
        varied = [each for each in tensors if gradient and each.name not in gradient.constants]
        self._count, self._has_constants = len(varied), len(varied) < len(tensors)
        keeps = gradient and gradient.keeps_values
        simple = len(varied) < 2 or not any(x.listed or (x.optional and not keeps) for x in varied)
        if not simple or varied != list(parameters[: len(varied)]):
            raise TypeError(
                f"{name} may differentiate one list or several tensors, as its first arguments; "
                "name the other tensors in Gradient(constants=)"
            )

    def record(self, proceed: Function, *args: Any) -> Any:
        """For any call."""
        if self._writes:
            name = "this call" if self._name.startswith("_") else self._name
            raise RuntimeError(
                f"{name} works in place and has no gradient, but an argument requires grad; "
                "detach it, or use torch.no_grad()"
            )
        if self.gradient is None:
            return proceed(*(map_tensors(Tensor.detach, arg) for arg in args))
        backward, forward = torch.is_grad_enabled(), internals.is_forward_grad_enabled()

        def proceed_as_called(*args: Any) -> Any:
            with (
                torch.set_grad_enabled(backward),  # outer levels of torch.func still record
                internals.set_forward_grad_enabled(forward),
                internals.below_view_tracking(),  # a fresh result is no one's view
            ):
                return proceed(*args)

        with internals.single_level_allowed():
            return self.record_plainly(proceed_as_called, *args)

    def record_plainly(self, proceed: Function, *args: Any) -> Any:
        """For a call outside `torch.func` whose results are newly allocated tensors."""
        if type(first := args[0]) not in _SEQUENCES and self._count == 1:
            result = self._apply((proceed, args), first)
        else:
            inputs = args[: self._count] if self._count > 1 else first
            result = self._apply((proceed, args), *inputs)
        return list(result) if type(result) is tuple and self._gives_list else result

    @cached_property
    def _apply(self) -> Function:
        assert self.gradient
        functions = _node_functions(self._op, self.gradient, self._count, self._has_constants)
        methods = {function.__name__: staticmethod(function) for function in functions}
        name = "Tritonops" + self._name.title().replace("_", "")
        node: Any = type(name, (internals.SingleLevelFunction,), methods)
        return node.apply


def _node_functions(op: Function, gradient: Gradient, count: int, constants: bool) -> Any:
    keeps_values, extras = gradient.keeps_values, gradient.extras

    def forward(ctx: Any, call: tuple[Function, tuple[Any, ...]], *inputs: Tensor) -> Any:
        proceed, args = call
        result, values = proceed(*args), list(args)
        if extras:
            ctx.mark_non_differentiable(*result[1:])
            ctx.set_materialize_grads(False)  # zeros for them would each cost a launch
            values, ctx.extras = [*values, *result[1:]], len(result) - 1
        if keeps_values:
            values += [] if extras else [result]
        elif count > 1:
            values[:count] = map(layout_of, inputs)
        else:
            values[0] = layout_of(inputs[0]) if args[0] is inputs[0] else [*map(layout_of, inputs)]
        if keeps_values or constants or extras:
            saved = [value if isinstance(value, Tensor) else None for value in values]
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)
            values = [None if isinstance(value, Tensor) else value for value in values]
        ctx.call = values, type(result) in _SEQUENCES and not extras, chosen_backend()
        return tuple(result) if type(result) is list else result

    def restored(ctx: Any) -> list[Any]:
        values, saved = ctx.call[0], ctx.saved_tensors
        return [a if b is None else b for a, b in zip(values, saved)] if saved else values

    def backward(ctx: Any, *grads: Tensor) -> Any:
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        (first, *rest), (_, gives_list, backend) = restored(ctx), ctx.call
        if (takes_list := type(first) is list) and not keeps_values:
            first = list(map(ListedInput, first, ctx.needs_input_grad[1:]))
        grad = list(grads) if gives_list else grads[0]
        result = run_on(backend, gradient.backward, grad, first, *rest)
        return None, *(result if takes_list or count > 1 else [result])

    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Any:
        first, *rest = restored(ctx)
        if gradient.forward is None:
            raise NotImplementedError(f"{op} has no forward-mode derivative")
        tangent: Any = list(tangents) if count > 1 else tangents[0]
        if type(first) is list:  # integers have no tangent
            tangent = [
                torch.zeros(x.shape, dtype=x.dtype, device=x.device) if t is None else t
                for t, x in zip(tangents, first)
            ]
        if gradient.forward is not LINEAR:
            result = gradient.forward(tangent, first, *rest)
        else:
            result = op(*tangent, *rest[count - 1 :]) if count > 1 else op(tangent, *rest)
        if extras:
            return result, *[None] * ctx.extras
        results = [
            t if t.is_floating_point() or t.is_complex() else None for t in tensors_in([result])
        ]
        return tuple(results) if type(result) in _SEQUENCES else results[0]

    return [forward, backward, jvp]
