"""Kinds of field. Each says how its rows are found and read."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from math import prod
from typing import Any, ClassVar, Self

from torch import Tensor

from tritonops._core.dtypes import is_indexable
from tritonops._core.layout import Layout, dense
from tritonops._ops.copy.converting import can_rearrange, convert_on_cpu, only_widens
from tritonops._ops.copy.row_index import check_below
from tritonops._ops.images.recipe import Recipe
from tritonops._ops.read.job import Job, Selection
from tritonops._runtime.call import Call, TorchStep

_KINDS: dict[str, type["Field"]] = {}


class Field(ABC):
    """A source of rows. An instance of a subclass may stand wherever a loader takes a tensor.

    An operator makes the field anew from its `kind`, `tensors` and `options`, without `__init__`.
    So the methods may use only those.

    Args:
        tensors: All on one device. The first has an entry for each row. `results`, `jobs` and
            `on_cpu` find layouts in their place.
        options: Numbers, strings, None, and tuples of them.
    """

    kind: ClassVar[str]  # its name in the saved formats, by default that of its class
    outputs: ClassVar[int] = 1  # the tensors that a batch of it has
    _sizes: tuple[int, ...] = ()  # as a user gives it: the rows of each part of its `Concat`
    sizes: Sequence[int] = ()  # for `results`, `jobs` and `read`: what `measure` gave for the batch

    def __init__(self, tensors: Sequence[Any], options: tuple[Any, ...] = ()) -> None:
        self.tensors, self.options = list(tensors), options

    def __init_subclass__(cls, kind: str = "") -> None:
        cls.kind = kind or cls.__name__
        if _KINDS.setdefault(cls.kind, cls) is not cls:
            raise TypeError(f"there is a kind of field called {cls.kind} already")

    def __reduce__(self) -> tuple[Any, ...]:
        return field_of_kind, (self.kind, self.tensors, self.options)

    @classmethod
    def of(cls, tensors: Sequence[Any], options: tuple[Any, ...]) -> Self:
        field = object.__new__(cls)
        Field.__init__(field, tensors, options)
        return field

    @abstractmethod
    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        """The dense layouts of `count` rows after `recipe`, or an error that blames `name`."""

    @abstractmethod
    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Any]:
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
        return text if type(self) is Dense else f"{self.kind}{self.options}: {text}"

    def value(self, outs: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        """What stands for the field in a batch."""
        return tuple(outs) if self.outputs > 1 else outs[0]

    # The rest is optional.

    def as_given(self) -> Any:
        """What a user gives for such a field, which is what a pickle holds."""
        return self

    @property
    def measures(self) -> int:
        """How many numbers the host must know of a batch's rows to shape its tensors."""
        return 0

    def measure(self, rows: Tensor, batch: Tensor, batches: int) -> list[Tensor]:
        """Those numbers, as vectors over so many `batches`. `batch` says where each row goes."""
        return []

    def on_cpu(
        self, call: Call, outs: list[Layout], index: Any, recipe: Recipe
    ) -> list[Layout | TorchStep] | None:
        """A quicker `read` for CPU tensors, as prepared steps that check the `index`, or None."""
        return None

    def subset(self, rows: Tensor, take: Callable[..., Tensor]) -> list[Tensor]:
        """The tensors of a field with only these rows.

        `take(tensor, rows)` gathers, and `take(tensor, starts, lengths)` joins runs of rows.
        """
        return [take(self.tensors[0], rows), *self.tensors[1:]]

    def subset_bytes(self, rows: Tensor) -> int:
        """The memory of what `subset` gathers."""
        return len(rows) * row_bytes(self.tensors[0])

    def items(self, value: Any) -> Sequence[Any]:
        """The rows of a batch, for a loader's `dataset`."""
        return list(zip(*value)) if self.outputs > 1 else value.unbind()

    def of_items(self, items: Sequence[Any]) -> Self | None:
        """A field with these rows, if they cannot simply be stacked."""
        return None


class Dense(Field):
    """A tensor whose first dim counts the rows."""

    of_lists = False  # while a loader is made: its rows are lists, which happen to be equally long

    def results(self, count: int, recipe: Recipe, name: str) -> list[Layout]:
        (x,) = self.tensors
        return [recipe.result(dense((count, *x.shape[1:]), x.dtype, x.device), name)]

    def jobs(self, call: Call, outs: list[Layout], rows: Selection, recipe: Recipe) -> list[Job]:
        return [Job(outs[0], self.tensors[0], rows, recipe)]

    def read(self, rows: Selection, recipe: Recipe) -> list[Tensor]:
        return [rows.read(self.tensors[0], recipe)]

    def as_given(self) -> Any:
        return self.tensors[0]

    def on_cpu(
        self, call: Call, outs: list[Layout], index: Any, recipe: Recipe
    ) -> list[Layout | TorchStep] | None:
        (x,), convert = self.tensors, recipe.convert
        suits = is_indexable(x.dtype) and (convert is None or can_rearrange(x.dtype))
        widens = convert and not recipe.augment and only_widens(convert, x.dtype)
        if not (suits and (widens or recipe.is_plain(len(x.shape)))) or 0 in x.shape:
            return None
        rows = call.torch(_select, x, index)
        if widens:
            call.torch(Tensor.copy_, outs[0], rows)
        elif convert:
            convert_on_cpu(call, outs[0], rows, x.dtype, convert)
        return [outs[0] if convert else rows]


def row_bytes(source: Any) -> int:
    return prod(source.shape[1:]) * source.dtype.itemsize


def _select(source: Tensor, index: Tensor) -> Tensor:
    try:  # torch checks the range on its way, but does not say where it failed
        return source.index_select(0, index)
    except (IndexError, RuntimeError):
        check_below(index, len(source))
        raise


def field_of_kind(kind: str, tensors: Sequence[Any], options: tuple[Any, ...]) -> Any:
    """Pickles name this function, and no class."""
    return _KINDS[kind].of(tensors, options).as_given()


def encode_kinds(fields: Sequence[Field]) -> str:
    """What an operator needs beside the fields' tensors. It is empty if all are dense."""
    if all(type(field) is Dense for field in fields):
        return ""
    return repr([(field.kind, len(field.tensors), field.options) for field in fields])


def decode_fields(tensors: Sequence[Any], kinds: str, sizes: Sequence[int] | None) -> list[Field]:
    if not kinds:
        return [Dense([tensor]) for tensor in tensors]
    left, numbers = iter(tensors), iter(sizes or ())
    parsed = (_parse_short if len(kinds) < 2**12 else _parse_long)(kinds)
    fields = [_KINDS[kind].of([*islice(left, n)], how) for kind, n, how in parsed]
    for field in fields:
        field.sizes = list(islice(numbers, field.measures))
    return fields


# The offsets of an `Around` can serialise to megabytes, so few long ones are kept.
_parse_short, _parse_long = (lru_cache(maxsize=n)(ast.literal_eval) for n in (256, 4))
