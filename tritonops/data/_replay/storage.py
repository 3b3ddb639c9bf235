"""What a replay buffer stores: its fields, learnt from the first step, and their memory."""

import copy
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.augment import Augment
from tritonops._core.convert import statistics_of
from tritonops._core.dtypes import ELEMENTS, element
from tritonops._core.layout import Layout, dense
from tritonops._core.memory import allocating
from tritonops._ops.images.recipe import encode_recipes, recipe_of
from tritonops._ops.images.views import aligned
from tritonops._ops.replay.fields import Stack, decode_stacks, encode_stacks
from tritonops._ops.replay.state import CURSORS, Ledger, frame_slots
from tritonops._ops.sampling.sum_tree import level_starts
from tritonops._runtime.internals.dispatch import mark_static
from tritonops._runtime.internals.trees import pytree
from tritonops._tensors.foreign import readable
from tritonops._tensors.static import static_tensor
from tritonops.data._fields import Fields, describe, flatten, option_per_field, stack_rows
from tritonops.data._replay.inputs import Lead, without_envs

_PARTS = len(Ledger._fields)
_NO_TREE = torch.float32  # the dtype of an empty tree: some devices refuse float64 at any size


class Options(NamedTuple):
    """The options that decide the shape of the storage."""

    steps: int  # for each environment
    num_envs: int
    frames: int  # the most in a field of an observation; 0 if observations are not shared
    priority_alpha: float | None


class Group(NamedTuple):
    """The fields of one argument of `add`."""

    name: str
    structure: Any
    paths: list[Any]
    models: list[tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of each field

    @staticmethod
    def of(nest: Any, name: str) -> "Group":
        fields = flatten(nest, name)
        for each, path in zip(fields.names, fields.paths):
            if any(isinstance(key, pytree.GetAttrKey) for key in path):  # files hold no classes
                raise TypeError(f"{each} is in a named tuple or a class; use a dict or a tuple")
        tensors = [readable(value, each) for each, value in zip(fields.names, fields.values)]
        models = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        return Group(name, fields.structure, fields.paths, models)

    def take(self, nest: Any, count: int = 0) -> list[Any]:
        """The values of `nest` in this group's order.

        A list of `count` items, by default `num_envs`, is rows if the fields need that.
        """
        rows = isinstance(nest, list) and any(hasattr(row, "shape") for row in nest[:1])
        if not (self.paths[0] or rows or isinstance(nest, Mapping)):
            return [nest]
        count = count or self.models[0][0][0]
        values = self._find(nest) or self._find(stack_rows(nest, self.name, count))
        if not values:
            names = [] if nest is None else flatten(nest, self.name).names
            raise ValueError(
                f"{self.name} has the fields {names}, but the buffer stores {self.names()}"
            )
        return values

    def _find(self, nest: Any) -> list[Any]:
        fields = flatten(nest, self.name) if nest is not None else None
        found = dict(zip(fields.paths, fields.values)) if fields else {}
        if len(found) != len(self.paths) or any(path not in found for path in self.paths):
            return []
        return [found[path] for path in self.paths]

    def names(self) -> list[str]:
        return [self.name + pytree.keystr(path) for path in self.paths]


class Storage:
    """The ledger and the stores for steps like this one, which is not added.

    `frame_stack` is a nest of numbers that mirrors `obs`, or None if all have `options.frames`.
    `tensors` are those of a pickled storage.
    """

    def __init__(
        self,
        options: Options,
        frame_stack: Any,
        convert: Any,
        augment: Any,
        device: torch.device,
        obs: Any,
        action: Any,
        extras: Any,
        tensors: list[Tensor] | None = None,
    ) -> None:
        first = Group.of(obs, "obs")
        self.groups = [first, first._replace(name="next_obs"), Group.of(action, "action")]
        if extras:
            self.groups.append(Group.of(extras, "extras"))
        self.observations, self.has_extras = len(first.paths), bool(extras)
        self.names = [name for group in self.groups for name in group.names()]
        self.models = [model for group in self.groups for model in group.models]
        for name, (shape, dtype) in zip(self.names, self.models):
            element(dtype, f"the dtype of {name}")
            if shape[:1] != (options.num_envs,):
                raise ValueError(
                    f"{name} has shape {shape}; its first dim must be num_envs={options.num_envs}"
                )
        converts = option_per_field(convert, flatten(obs, "obs"))
        augments = option_per_field(augment, flatten(obs, "obs"), Augment)
        recipes = list(map(recipe_of, converts, augments))
        batches = [dense(shape, dtype, device) for shape, dtype in self.models]
        for name, batch, recipe in zip(self.names, batches, recipes):
            recipe.result(batch, name)
        augments = aligned(self.names, batches, recipes)
        depths = [options.frames] * self.observations
        if frame_stack is not None:
            depths = option_per_field(frame_stack, flatten(obs, "obs"), int, "frame_stack")
        stacks = [_stack(name, x[0], n or 1) for name, x, n in zip(self.names, self.models, depths)]
        self.stacks = encode_stacks(stacks) if options.frames else ""
        self.convert = encode_recipes(converts, augments)
        self.only_convert = encode_recipes(converts, [None] * len(converts))
        self.statistics, self.device = statistics_of(converts) or None, device
        if tensors is None:
            tensors = _allocate([*ledger_layouts(options, device), *self.store_layouts(options)])
            for tensor in tensors:
                tensor.zero_()
            Ledger(*tensors[:_PARTS]).tree[-1:].fill_(1)
        self._hold(tensors)

    def _hold(self, tensors: list[Tensor]) -> None:
        self.ledger, self.stores = tensors[:_PARTS], tensors[_PARTS:]
        self.device = tensors[0].device
        for tensor in tensors:
            mark_static(tensor)

    @property
    def tensors(self) -> list[Tensor]:
        return self.ledger + self.stores

    def moved(self, device: torch.device) -> "Storage":
        """A copy on another device."""
        other = copy.copy(self)
        other._hold(_allocate([dense(t.shape, t.dtype, device) for t in self.tensors]))
        for target, tensor in zip(other.tensors, self.tensors):
            target.copy_(tensor)
        return other

    def store_layouts(self, options: Options) -> list[Layout]:
        (steps, envs, frames, _), device = options, self.device
        layouts = [dense((steps * envs, *shape[1:]), dtype, device) for shape, dtype in self.models]
        if frames:
            length = envs * frame_slots(steps, frames)
            stacks = decode_stacks(self.stacks, frames, self.observations)
            layouts[: 2 * self.observations] = [
                dense((length, *stack.frame_shape(shape[1:])), dtype, device)
                for stack, (shape, dtype) in zip(stacks, self.models)
            ]
        return layouts

    def take(self, nests: list[Any], lead: Lead) -> list[Any]:
        """The values of `obs`, `next_obs`, `action` and `extras`, flat."""
        if nests[-1] and not self.has_extras:
            raise ValueError("extras is given, but the first step had none")
        pairs = zip(self.groups, nests)
        return [value for group, nest in pairs for value in group.take(nest, *lead[:1])]

    def checked(self, values: list[Any], lead: Lead) -> list[Tensor]:
        """Flat values as tensors, each of which fits its store without losing a value.

        With the `lead` of many steps, they get the leading dims (time, envs).
        """
        tensors = []
        for value, name, (shape, dtype) in zip(values, self.names, self.models):
            tensor = readable(value, name)
            wanted = (*lead, *shape[1:]) if lead else shape
            if tensor.shape != wanted or not _fits(tensor.dtype, dtype):
                raise ValueError(
                    f"{name} is {describe(tensor)}, but the buffer stores {dtype} of shape {shape}"
                    + (f"; for this reward give the shape {wanted}" if lead else "")
                    + without_envs(lead)
                )
            tensor = tensor[:, None] if len(lead) == 1 else tensor
            tensors.append(tensor.detach() if tensor.requires_grad else tensor)
        return tensors

    def extras_for(self, fields: Fields, lead: tuple[int, ...]) -> tuple[list[Tensor], list[Any]]:
        """The stores of some of the extras, and the values for them, with these leading dims."""
        known = self.groups[-1].paths * self.has_extras
        places = {self.names[-i]: -i for i in range(1, len(known) + 1)}
        stores, values = [], []
        for name, value in zip(fields.names, fields.values):
            if name not in places:
                raise ValueError(f"{name} is not among the buffer's extras, {sorted(places)}")
            store, tensor = self.stores[places[name]], readable(value, name)
            wanted = (*lead, *store.shape[1:])
            if tensor.shape != wanted or not _fits(tensor.dtype, store.dtype):
                raise ValueError(
                    f"{name} is {describe(tensor)}; for these keys give {store.dtype} of shape "
                    f"{wanted}"
                )
            stores.append(store)
            values.append(tensor.detach().reshape(prod(lead), *store.shape[1:]))
        return stores, values

    def is_like(self, example: dict[str, Any]) -> bool:
        """Whether `example` would make the same fields."""
        ours, theirs = (flatten(each, "example") for each in (self.example(), example))
        kinds = [list(map(describe, fields.values)) for fields in (ours, theirs)]
        return ours.names == theirs.names and kinds[0] == kinds[1]

    def example(self) -> dict[str, Any]:
        """A step of zeros, from which the same storage can be made again."""
        nests: dict[str, Any] = {"obs": None, "action": None, "extras": {}}
        for name, structure, _, models in self.groups:
            if name in nests:
                zeros = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in models]
                nests[name] = structure.unflatten(zeros)
        return nests


def _allocate(layouts: list[Layout]) -> list[Tensor]:
    what = f"a replay buffer of {Ledger(*layouts[:_PARTS]).rewards.numel:,} steps"
    size = sum(layout.numel * layout.dtype.itemsize for layout in layouts)
    advice = "lower capacity, store a smaller dtype, or use share_next_obs or frame_stack"
    with allocating(what, size, layouts[0].device, advice):
        return [static_tensor(layout) for layout in layouts]


def _stack(name: str, shape: tuple[int, ...], frames: int) -> Stack:
    if frames > 1 and (len(shape) < 2 or shape[1] % frames):
        raise ValueError(
            f"{name} has shape {shape}; with frame_stack={frames} its second dim must be a "
            "multiple of that. If only some fields are stacks, give frame_stack a dict of those"
        )
    return Stack(frames, frames > 1 and shape[1] != frames)


def _fits(given: torch.dtype, stored: torch.dtype) -> bool:
    """Floats may round, and integers may widen."""
    if given == stored or given not in ELEMENTS or given.is_complex:
        return given == stored
    if stored.is_floating_point or stored.is_complex or given == torch.bool:
        return True
    if given.is_floating_point or stored == torch.bool:
        return False
    theirs, ours = torch.iinfo(given), torch.iinfo(stored)
    return ours.min <= theirs.min and theirs.max <= ours.max


def ledger_layouts(options: Options, device: torch.device) -> Ledger[Layout]:
    rows = options.steps * options.num_envs
    tree = dense((0,), _NO_TREE, device)
    if options.priority_alpha is not None:
        tree = dense((level_starts(rows)[-1] + 1,), torch.float64, device)
    return Ledger(
        dense((CURSORS, options.num_envs), torch.int64, device),
        dense((rows,), torch.float32, device),
        dense((rows,), torch.uint8, device),
        dense((rows if options.frames else 0,), torch.int64, device),
        tree,
    )
