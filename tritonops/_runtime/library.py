"""Registering an operator with everything that PyTorch expects of one.

`torch.library.custom_op` would do most of this, at several times the host cost of a small kernel,
and without forward-mode or `torch.func` gradients.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._core.checks import check_storage
from tritonops._core.layout import Layout, allocate, layout_of
from tritonops._core.memory import check_not_read_only
from tritonops._runtime import inlining
from tritonops._runtime.accelerator import keep_eager
from tritonops._runtime.atomic import uninterrupted
from tritonops._runtime.autograd import Gradient, Recorder, has_tangents
from tritonops._runtime.backend import inherited_backend, keeps_kernels, on_host, passes, run_on
from tritonops._runtime.call import Call, TorchStep
from tritonops._runtime.executor import Function, Operation
from tritonops._runtime.internals.autograd import below_autograd
from tritonops._runtime.internals.dispatch import Functionalising, no_subclass_functions
from tritonops._runtime.internals.inductor import read_before_writing
from tritonops._runtime.internals.trees import pytree
from tritonops._runtime.schema import (
    check_tensors,
    is_dtensor,
    map_tensors,
    parameters_of,
    tensors_in,
)

_library = torch.library.Library("tritonops", "DEF")
OPERATORS: dict[str, "Operator"] = {}
# From `_ops/sharded.py`. Each gets the layouts of the results, and then the arguments.
DTENSOR_RULES: dict[str, Function] = {}


def exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


class Operator(Operation):
    """A `torch.library` operator. Its functions all get the schema's arguments, in their order.

    Args:
        schema: As for `torch.library.define`.
        result: Gets layouts for tensors that have passed `check`. Checks the rest, and returns the
            output's `Layout`, a list or tuple of them, or None. As the fake it gets symbolic sizes.
        reference: Gets tensors that `result` has accepted, and computes the output in plain torch,
            in new memory, with no value read on the host. Its strides are put right afterwards.
        plan: Gets a `Call`, the allocated output's layouts and then what `result` got. Adds the
            kernel launches that fill the output. None says that `reference` serves every backend,
            as a loop over tiles whose `step`s launch the kernels.
        on_cpu: Like `plan`, for a quicker way on the torch backend with CPU tensors. Returns what
            the operator returns, as layouts or a `TorchStep`, or None to leave it to `reference`.
        check_values: Gets tensors, and raises for bad values where the host may read them. It runs
            before `plan`'s steps or `reference`; `on_cpu` does its own checking.
        gradient: A `Gradient`, or `NO_GRADIENT`. Only an operator that writes in place needs none.
        vmap: Gets the batch size, each argument's batch dim and the arguments. Returns results that
            are batched at dim 0. Without it, each sample is a call.
        inline: Like `reference`, for `torch.compile` to fuse with its neighbours. It returns
            `NotImplemented` for a call that is better left to the kernel, as all are without it.
        per_call: The names of numbers that may differ in every call, such as an offset.
        arguments: For a long schema, a named tuple of its parameters. The functions above, but for
            the gradient's, then get one of these in place of the run of arguments.
        across_devices: Whether its tensors may be on different devices.
        draws: Whether it draws random numbers.
        writes_for_users: Whether a private operator writes to tensors that users choose.
    """

    def __init__(
        self,
        schema: str,
        *,
        result: Function,
        reference: Function,
        plan: Function | None,
        on_cpu: Function | None = None,
        check_values: Function | None = None,
        gradient: Gradient | None = None,
        vmap: Function | None = None,
        inline: Function | None = None,
        per_call: Collection[str] = (),
        arguments: Any = None,
        across_devices: bool = False,
        draws: bool = False,
        writes_for_users: bool = False,
    ) -> None:
        tags = [torch.Tag.pt2_compliant_tag] + [torch.Tag.nondeterministic_seeded] * draws
        self.name: str = _library.define(schema, tags=tags)
        self.parameters = parameters_of(schema, per_call)
        self.writes_for_users = writes_for_users or not self.name.startswith("_")
        named = partial(_named, arguments, self.parameters)
        self._result, self._reference = named(result, 0), named(reference, 0)
        self._plan, self._on_cpu = named(plan, 2), named(on_cpu, 2)
        self.plans = plan is not None
        self._check_values, self.across_devices = named(check_values, 0), across_devices
        self._op = op = getattr(torch.ops.tritonops, self.name).default
        self._defaults = tuple(parameter.default for parameter in self.parameters)
        self._written = [i for i, parameter in enumerate(self.parameters) if parameter.written]
        self._recorder = Recorder(schema, op, gradient, self.parameters)
        self._inline = named(inline, 0)
        self.calls = self.prepared()
        self.call, self.attempt = self.calls.call, self.calls.attempt
        OPERATORS[self.name] = self

        for key in ("CPU", "CUDA", "CompositeExplicitAutograd"):
            _library.impl(self.name, keep_eager(self._kernel), key)
        _library.impl(self.name, self.calls.autograd, "Autograd")
        torch.library.register_fake(op, self._fake, lib=_library)
        torch.library.register_torch_dispatch(op, Functionalising, self._compiled, lib=_library)
        if vmap or not self._written:
            rule = named(vmap, 2) or self.one_by_one
            torch.library.register_vmap(op, partial(self._batched, rule), lib=_library)
        if self._written:  # torch's own handling of lazy views needs an op that returns its output
            for key in ("Conjugate", "Negative"):
                _library.impl(self.name, self._resolving, key)

    def dispatch(self, *args: Any) -> Any:
        """The call through torch's dispatcher, which tracers and modes see."""
        if torch.compiler.is_dynamo_compiling():  # each line that it traces costs a guard
            if self._inline is not None and keeps_kernels():  # only for the guard on the backend
                pass
        else:
            check_tensors(self.parameters, args)
            if torch.is_inference_mode_enabled() and self._has_dtensors(args):
                return self.on_dtensors(*args)
            for tensor in tensors_in(args):  # torch reads a lazy view before the operator gets it
                if type(tensor) is Tensor and (tensor.is_conj() or tensor.is_neg()):
                    check_storage("a conjugated or negated view", tensor)
            if exporting_to_onnx() and self.plans and not self._written:  # it knows torch's ops
                return self._reference(*args)
        try:  # the handler also makes Dynamo run a call eagerly if it cannot trace it
            return self._op(*args)
        except RuntimeError as error:
            if "Expected a value of type" in str(error):  # the schema's word for a wrong type
                raise TypeError(str(error).partition("\n")[0]) from None
            raise
        except TypeError as error:
            if "all __torch_function__ handlers" not in str(error):
                raise
        # Subclasses may refuse each other, as torchvision's Image and Mask do.
        with no_subclass_functions():
            return self._op(*args)

    def build(self, call: Call, on_kernels: bool, args: list[Any]) -> Any:
        """Check layouts, and write the call's steps. Returns what the call returns."""
        self.check(args)
        result, readable = self._result(*args), on_host(call.device)
        if readable and not on_kernels and self._on_cpu and not torch.is_autocast_enabled("cpu"):
            returned = self._on_cpu(call, _map_layouts(call.allocate, result), *args)
            if returned is not None:
                return None if result is None else returned
        if readable and self._check_values:
            call.check(self._check_values, *args)
        if on_kernels and self.plans:
            out = _map_layouts(call.allocate, result)
            self._plan(call, out, *args)
            return out
        values = call.torch(self._reference, *args)
        if result is None:
            return None
        return call.torch(_with_strides, values, _map_layouts(lambda x: x.strides, result))

    def differentiator(self, call: Call, on_kernels: bool, run: Function) -> Function | None:
        """What a prepared call hands over to if an argument requires grad."""
        if call.steps and all(type(s) is TorchStep and s.differentiable for s in call.steps):
            return None
        only_launches = call.steps and TorchStep not in map(type, call.steps)
        if only_launches and not (self._recorder.gradient or self._written):
            return None  # autograd sees no launch, so the results have no gradient
        return partial(self.recorder(on_kernels), run)

    def recorder(self, on_kernels: bool) -> Function:
        """For a call that skips the dispatcher. It takes what computes the values, and `args`."""
        plainly = on_kernels and self.plans and self._recorder.gradient
        return self._recorder.record_plainly if plainly else self._recorder.record

    def _completed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that have their default."""
        return args + self._defaults[len(args) :]

    def _kernel(self, *args: Any) -> Any:
        if passes.is_bw and (name := inherited_backend()):
            return run_on(name, self.calls.run, *args)
        return self.calls.run(*args)

    def autograd(self, *args: Any, proceed: Function | None = None) -> Any:
        """The dispatcher's first step. `proceed` may stand for all the later ones."""
        if passes.is_bw and (name := inherited_backend()):
            return run_on(name, self.autograd, *args)
        if not proceed:
            proceed = self.on_dtensors if self._has_dtensors(args) else self._below_autograd
        args = self._completed(args)
        tensors = tensors_in(args)
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if tracked or has_tangents(tensors):
            return self._recorder.record(proceed, *args)
        return proceed(*args)

    def _below_autograd(self, *args: Any) -> Any:
        with below_autograd():
            return self._op(*args)

    def _has_dtensors(self, args: Sequence[Any]) -> bool:
        return self.name in DTENSOR_RULES and any(map(is_dtensor, tensors_in(args)))

    def on_dtensors(self, *args: Any) -> Any:
        with torch.inference_mode(False):  # in which a DTensor from outside has no views
            args = tuple(map_tensors(Tensor.detach, arg) for arg in self._completed(args))
        return DTENSOR_RULES[self.name](self._layouts(args), *args)

    def _layouts(self, args: tuple[Any, ...]) -> Any:
        """Those of the results, after all checks."""
        check_tensors(self.parameters, args)
        layouts = [map_tensors(layout_of, arg) for arg in self._completed(args)]
        self.check(layouts)
        return self._result(*layouts)

    def _fake(self, *args: Any) -> Any:
        if self._inline and any(not tensor.is_meta for tensor in tensors_in(args)):
            inlining.tag_caches(keeps_kernels())
        return _map_layouts(allocate, self._layouts(args))

    def _compiled(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """The call as the compiler functionalises it. An exported program keeps the operator."""
        if self._has_dtensors(args):  # in inference mode, where `autograd` has not seen the call
            with mode:
                return self.on_dtensors(*args)
        wrapped = any(hasattr(kind, "__tensor_flatten__") for kind in types)  # these unwrap first
        if self._inline and not (wrapped or keeps_kernels() or torch.compiler.is_exporting()):
            with mode:
                layouts = self._layouts(args)
                outs = [layouts] if type(layouts) is Layout else layouts or []
                if inlining.inductor_handles([*tensors_in(args), *outs]):
                    values = self._inline(*self._completed(args))
                    if values is not NotImplemented:
                        return _map_layouts(inlining.laid_out, layouts, values)
        if self._written and not torch.compiler.is_exporting():
            read_before_writing(op, self._written)
        return mode.__torch_dispatch__(op, types, args, kwargs)

    def _batched(self, rule: Function, info: Any, dims: Sequence[Any], *args: Any) -> Any:
        dims = (*dims, *[None] * (len(self.parameters) - len(dims)))
        result = rule(info.batch_size, dims, *self._completed(args))
        return result, [0] * len(result) if isinstance(result, list) else 0

    def one_by_one(self, size: int, dims: Any, *args: Any) -> Any:
        """The vmap rule that makes a call for each sample."""

        def sample(i: int) -> Any:
            pick = lambda x, dim: x if dim is None else x.select(dim, i)  # noqa: E731
            return [pytree.tree_map(pick, a, d) if d is not None else a for a, d in zip(args, dims)]

        results = [self._op(*sample(i)) for i in range(size)]
        return pytree.tree_map(lambda *each: torch.stack(each), *results)

    def _resolving(self, *args: Any) -> Any:
        args = self._completed(args)
        for i in self._written:
            for tensor in tensors_in([args[i]]):
                check_not_read_only(self.parameters[i].name, tensor)
        plain = [map_tensors(lambda t: t.resolve_conj().resolve_neg(), arg) for arg in args]
        result = self._op(*plain)
        for i in self._written:
            for lazy, resolved in zip(tensors_in([args[i]]), tensors_in([plain[i]])):
                if lazy.is_conj() or lazy.is_neg():
                    lazy.copy_(resolved)
        return result


class Composite(Operation):
    """Operators that follow one another, prepared as one call. The dispatcher does not know it.

    Args:
        schema: Its parameters, as for an `Operator`.
        apart: Calls the operators one by one, as tracers, modes and the torch backend need.
        plan: Gets a `Call` and layouts, allocates, adds the launches, and returns the result.
        on_cpu: The same for a quicker way with CPU tensors on the torch backend. It may give None.
        per_call, arguments: As for an `Operator`.
    """

    def __init__(
        self,
        schema: str,
        apart: Function,
        plan: Function,
        on_cpu: Function,
        per_call: Collection[str] = (),
        arguments: Any = None,
    ) -> None:
        self.name, self.parameters = schema.partition("(")[0], parameters_of(schema, per_call)
        named = partial(_named, arguments, self.parameters)
        self._apart, self._plan, self._on_cpu = named(apart, 0), named(plan, 1), named(on_cpu, 1)

    def dispatch(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._apart(*args)
        with uninterrupted():  # a mode runs Python between the operators
            return self._apart(*args)

    def build(self, call: Call, on_kernels: bool, args: list[Any]) -> Any:
        self.check(args)
        if on_kernels:
            return self._plan(call, *args)
        quicker = on_host(call.device) and self._on_cpu(call, *args)
        return quicker or call.torch(self._apart, *args)


def step(
    schema: str, in_torch: Function, plan: Function, arguments: Any, per_call: Collection[str] = ()
) -> Callable[[Any], Any]:
    """For use inside an operator: a function of one `arguments` that runs `plan` or `in_torch`."""
    operation = Composite(f"{schema} -> ()", in_torch, plan, lambda *_: None, per_call, arguments)
    run = operation.prepared().run
    if isinstance(arguments, type):
        return lambda args: run(*args)
    return lambda args: run(*args[:-1], *args[-1])  # it comes from `ending_in`


def alias(schema: str) -> Callable[[Function], None]:
    """Defines an operator that only calls others, and so has their gradients and fakes."""
    _library.define(schema)
    return lambda call: _library.impl(schema.partition("(")[0], call, "CompositeImplicitAutograd")


def _named(arguments: Any, parameters: Sequence[Any], function: Any, leading: int) -> Any:
    """`function` with all that follows its `leading` arguments gathered in one named tuple."""
    if arguments is None or function is None:
        return function
    if arguments._fields != (names := tuple(parameter.name for parameter in parameters)):
        raise TypeError(f"{arguments.__name__} must have the schema's names: {names}")
    return lambda *args: function(*args[:leading], arguments(*args[leading:]))


def _map_layouts(function: Function, result: Any, *others: Any) -> Any:
    if result is None or isinstance(result, Layout):
        return result and function(result, *others)
    return (list if isinstance(result, list) else tuple)(map(function, result, *others))


def _with_strides(values: Any, strides: Any) -> Any:
    """A reference's results, laid out as the kernels' and the fake's are."""
    if not isinstance(values, Tensor):
        return type(strides)(map(_with_strides, values, strides))
    if values.stride() == strides:
        return values
    if all(a == b or n < 2 for a, b, n in zip(values.stride(), strides, values.shape)):
        return values.as_strided_(values.shape, strides)
    return values.new_empty_strided(values.shape, strides).copy_(values)


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: a view with the batch in dim 0, broadcast if the tensor has none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def refuse_batched(name: str, dims: Any) -> None:
    """For vmap rules: raise if one of `dims`, a nest of batch dims, is not None."""
    if any(dim is not None for dim in pytree.tree_leaves(dims)):
        raise RuntimeError(f"vmap cannot map over {name}")
