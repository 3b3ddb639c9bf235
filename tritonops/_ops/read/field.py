"""Kinds of field. Each says how its rows are found and read."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, ClassVar, Self

from torch import Tensor

from tritonops._core.layout import Layout, dense
from tritonops._ops.images.job import Job, Selection
from tritonops._ops.images.recipe import Recipe
from tritonops._runtime.call import Call

_KINDS: dict[str, type["Field"]] = {}


class Field(ABC):
    """A source of rows. An instance of a subclass may stand wherever a loader takes a tensor.

    An operator makes the field anew from the name of its class, `tensors` and `options`, without
    `__init__`. So the methods may use only those two.

    Args:
        tensors: All on one device. The first has an entry for each row, and is cut when only some
            rows move to a device. `results` and `jobs` find layouts in their place.
        options: Numbers, strings, None, and tuples of them.
    """

    outputs: ClassVar[int] = 1  # the tensors that a batch of it has

    def __init__(self, tensors: Sequence[Any], options: tuple[Any, ...] = ()) -> None:
        self.tensors, self.options = list(tensors), options

    def __init_subclass__(cls) -> None:
        if _KINDS.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"there is a kind of field called {cls.__name__} already")

    def __reduce__(self) -> tuple[Any, ...]:
        return field_of_kind, (type(self).__name__, self.tensors, self.options)

    @classmethod
    def of(cls, tensors: Sequence[Any], options: tuple[Any, ...]) -> Self:
        field = object.__new__(cls)
        Field.__init__(field, tensors, options)
        return field

    @abstractmethod
    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        """The dense layouts of `count` rows after `recipe`, or an error that blames `name`."""

    @abstractmethod
    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Job]:
        """What fills `outs` on the kernels. The jobs of all fields share a launch, so none may read
        what another writes: give such a one to `plan.run_jobs` first."""

    @abstractmethod
    def read(self, rows: Selection, recipe: Recipe) -> list[Tensor]:
        """The same in plain torch."""

    def check(self, name: str) -> None:  # noqa: B027
        """Raise for bad values in `tensors`. A loader calls it once, and it may wait."""

    def describe(self, count: int) -> str:
        """What a loader's state must agree on, if it has `count` of the rows."""
        first, *rest = self.tensors
        shapes = [(count, *first.shape[1:]), *(tuple(x.shape) for x in rest)]
        text = ", ".join(f"{x.dtype} of shape {shape}" for x, shape in zip(self.tensors, shapes))
        return text if type(self) is Dense else f"{type(self).__name__}{self.options}: {text}"

    def value(self, *outs: Tensor) -> Any:
        """What stands for the field in a batch."""
        return outs if self.outputs > 1 else outs[0]


class Dense(Field):
    """A tensor whose first dim counts the rows."""

    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        (x,) = self.tensors
        return [recipe.result(dense((count, *x.shape[1:]), x.dtype, x.device), name)]

    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Job]:
        return [Job(outs[0], self.tensors[0], rows, recipe)]

    def read(self, rows: Selection, recipe: Recipe) -> list[Tensor]:
        return [rows.read(self.tensors[0], recipe)]


def field_of_kind(kind: str, tensors: Sequence[Any], options: tuple[Any, ...]) -> Field:
    """Pickles name this function, and no class."""
    return _KINDS[kind].of(tensors, options)


def encode_kinds(fields: Sequence[Field]) -> str:
    """What an operator needs beside the fields' tensors. It is empty if all are dense."""
    if all(type(field) is Dense for field in fields):
        return ""
    return repr([(type(field).__name__, len(field.tensors), field.options) for field in fields])


def decode_fields(tensors: Sequence[Any], kinds: str) -> list[Field]:
    if not kinds:
        return [Dense([tensor]) for tensor in tensors]
    left = iter(tensors)
    return [field_of_kind(kind, [*islice(left, n)], how) for kind, n, how in _parsed(kinds)]


_parsed = lru_cache(maxsize=256)(ast.literal_eval)
