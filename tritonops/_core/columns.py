"""The columns and tables of pandas, polars, Arrow and Hugging Face, as exact NumPy arrays.

None of these libraries is imported: a value of theirs says where it is from, and converts itself.
"""

import re
import sys
from collections.abc import Mapping
from numbers import Integral, Number
from typing import Any, NamedTuple

import numpy as np

_LIBRARIES = frozenset({"pandas", "polars", "pyarrow", "datasets"})
_STORED_INDEX = re.compile(r"__index_level_\d+__")  # what pandas calls an index that has no name
_OF_FRAMES = ("columns", "to_numpy")
_MISSING = "has no value; fill it in, or drop the row"
_SCANNED_ROWS = 4096  # of a Hugging Face column, whose lengths are found together


class BadRowError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"row {self.row} {self.problem}"


class Lists(NamedTuple):
    """A column whose rows differ in length."""

    values: np.ndarray  # the rows, one after another
    lengths: np.ndarray


def library_of(value: Any) -> str | None:
    packages = (str(kind.__module__).partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def is_hugging_face_dataset(value: Any) -> bool:
    return library_of(value) == "datasets" and hasattr(value, "with_format")


class DatasetColumn:
    """A column of a Hugging Face `Dataset` as a reader. Its `dtype` is object if it holds lists.

    Rows come as they are stored, in Arrow's form, unless they are `formatted`.
    """

    def __init__(self, dataset: Any, name: str, formatted: bool) -> None:
        self._arguments, self._name = (dataset, name, formatted), name
        self._stored, shown = dataset.with_format("arrow", [name]), dataset.format
        self._shown = dataset.with_format(shown["type"], [name], **shown["format_kwargs"])
        feature = dataset.features[name]
        self._formatted = formatted or getattr(feature, "decode", False)
        lists = is_list_column(self._stored[:0][name]) or None in getattr(feature, "shape", ())
        self.shape, self.dtype = (len(dataset),), np.dtype(object) if lists else None

    def __getitem__(self, rows: Any) -> Any:
        return (self._shown if self._formatted else self._stored)[rows][self._name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dataset_column, self._arguments

    def shown(self, row: int) -> Any:
        """The row in the dataset's format, if that has dtypes of its own."""
        typed = self._shown.format["type"] in ("torch", "numpy", "jax", "tensorflow")
        return self._shown[row : row + 1][self._name][0] if typed else None

    def lengths(self, name: str) -> np.ndarray:
        """Of all rows. Their values are not read."""
        lengths, compute = np.empty(self.shape, np.int64), __import__("pyarrow.compute").compute
        for start in range(0, len(lengths), _SCANNED_ROWS):
            column = self._stored[start : start + _SCANNED_ROWS][self._name]
            if hasattr(column.type, "storage_type"):
                column = column.combine_chunks().storage
            if column.null_count:
                row = start + np.asarray(column.is_null()).argmax()
                raise TypeError(f"{name}: row {row} {_MISSING}")
            lengths[start : start + _SCANNED_ROWS] = compute.list_value_length(column)
        return lengths


def dataset_column(dataset: Any, name: str, formatted: bool) -> DatasetColumn:
    """Pickles name this function, and no class."""
    return DatasetColumn(dataset, name, formatted)


def as_dataset_column(value: Any) -> Any:
    """`dataset[name]` as a reader, and anything else as it is."""
    if library_of(value) != "datasets" or not hasattr(value, "column_name"):
        return value
    if not is_hugging_face_dataset(source := value.source) or not _is_stored(source):
        return value
    return DatasetColumn(source, value.column_name, source.format["type"] is not None)


def _is_stored(dataset: Any) -> bool:
    if not isinstance(shown := getattr(dataset, "format", None), dict):
        return False
    return "columns" in shown and shown.get("type") not in ("custom", "")


def dataset_columns(dataset: Any, name: str) -> dict[str, DatasetColumn]:
    """The columns that a Hugging Face `Dataset` shows."""
    if not _is_stored(dataset):
        raise TypeError(
            f"{name} is a Hugging Face {type(dataset).__name__} that is streamed, has splits or "
            "has a transform; give one split as it is stored, or use DeviceDataLoader.from_dataset"
        )
    shown, plain = dataset.format, dataset.with_format(None)
    return {
        name: DatasetColumn(dataset, name, "dtype" in shown["format_kwargs"])
        if name in shown["columns"]
        else DatasetColumn(plain, name, False)
        for name in (dataset.column_names if shown["output_all_columns"] else shown["columns"])
    }


class Member:
    """One member of a reader's records, such as those of an HDF5 compound type."""

    def __init__(self, reader: Any, name: str) -> None:
        self.reader, self.name = reader, name
        self.shape, self.dtype = reader.shape + reader.dtype[name].shape, reader.dtype[name].base

    def __getitem__(self, rows: Any) -> Any:
        return self.reader[rows][self.name]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def named_columns(value: Any, name: str) -> dict[Any, Any] | None:
    """The entries of a mapping, a Hugging Face `Dataset` or a structured array; else None."""
    if is_hugging_face_dataset(value):
        return dataset_columns(value, name)
    if isinstance(value, Mapping):
        return dict(value)
    if not (isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.names):
        return None
    in_memory = isinstance(value, (np.ndarray, np.void))
    return {key: value[key] if in_memory else Member(value, key) for key in dtype.names}


def is_list_column(value: Any) -> bool:
    """Whether it is a column of Arrow or polars whose type lets its lists have any length."""
    library, dtype = library_of(value), getattr(value, "dtype", None)
    if library == "polars":
        return isinstance(dtype, sys.modules["polars"].List)
    kind = getattr(*((value, "type") if library == "pyarrow" else (dtype, "pyarrow_dtype")), None)
    return hasattr(kind, "value_field") and not hasattr(kind, "list_size")


def _table(value: Any) -> tuple[list[Any], list[int]] | None:
    """A table's names of columns, and the places of those that are not pandas' stored index."""
    library, index = library_of(value), []
    if library == "pyarrow" and hasattr(value, "column_names"):
        names = value.column_names
        index = (value.schema.pandas_metadata or {}).get("index_columns", [])
    elif library in ("pandas", "polars") and all(hasattr(type(value), x) for x in _OF_FRAMES):
        names = list(value.columns)
    else:
        return None
    kept = [i for i, x in enumerate(names) if x not in index and not _STORED_INDEX.match(str(x))]
    return names, kept or list(range(len(names)))


def column_names(value: Any) -> list[Any] | None:
    """The names along the last dim of a table's matrix, or of one row of a pandas frame."""
    if not (library := library_of(value)):
        return None
    if library == "datasets" and hasattr(value, "table"):
        return column_names(value.table)
    if table := _table(value):
        return [table[0][i] for i in table[1]]
    if library == "polars" and hasattr(getattr(value, "dtype", None), "fields"):
        return column_names(value.struct.unnest())
    return list(value.index) if is_series(value) and value.index.inferred_type == "string" else None


def is_series(value: Any) -> bool:
    return library_of(value) == "pandas" and hasattr(type(value), "iloc") and value.ndim == 1


def read_column(value: Any) -> np.ndarray | Lists:
    """Raises `ValueError` for a missing value, and for one that the result could not hold."""
    library = library_of(value)
    if library == "datasets" and hasattr(value, "table"):
        return read_column(value.table)
    if table := _table(value):
        names, kept = table
        if library == "pandas":
            return _pandas_frame(value if len(kept) == len(names) else value.iloc[:, kept])
        columns = value.columns if library == "pyarrow" else value.get_columns()
        return _matrix([names[i] for i in kept], [columns[i] for i in kept])
    if library == "pyarrow" and hasattr(value, "null_count"):
        return _arrow(value)
    if library == "polars" and hasattr(value, "is_null"):
        return _polars(value)
    return _pandas(value) if library == "pandas" and hasattr(value, "isna") else np.asarray(value)


def _refuse_missing(missing: Any) -> None:
    if (missing := np.asarray(missing)).any():
        raise BadRowError(int(missing.argmax()), _MISSING)


def _nested(flat: Any, has_nulls: bool, lengths: np.ndarray) -> np.ndarray | Lists:
    """A list column, from the `flat` column of its values."""
    if has_nulls:
        row = np.searchsorted(lengths.cumsum(), np.asarray(flat.is_null()).argmax() + 1)
        raise BadRowError(int(row), "holds a null; fill it in, or drop the row")
    values = read_column(flat)
    if isinstance(values, Lists):
        row = np.searchsorted(lengths.cumsum(), (values.lengths != values.lengths[0]).argmax() + 1)
        raise BadRowError(int(row), "holds lists of another length; only the outer one may vary")
    if len(lengths) and (lengths != lengths[0]).any():
        return Lists(values, lengths)
    return values.reshape(len(lengths), int(lengths[:1].sum()), *values.shape[1:])


def _arrow(column: Any) -> np.ndarray | Lists:
    compute = __import__("pyarrow.compute").compute
    if column.null_count:
        _refuse_missing(column.is_null())
    kind = column.type
    if hasattr(kind, "storage_type"):  # a tensor or a Hugging Face array, stored as lists
        whole = column.combine_chunks() if hasattr(column, "chunks") else column
        stored = _arrow(whole.storage)
        return whole.to_numpy_ndarray() if hasattr(whole, "to_numpy_ndarray") else stored
    if hasattr(kind, "run_end_type"):
        return _arrow(compute.run_end_decode(column))
    if hasattr(kind, "index_type"):  # a dictionary, whose entries may be null
        return _arrow(column.cast(kind.value_type))
    if not hasattr(kind, "value_field"):
        return column.to_numpy(zero_copy_only=False)
    values, lengths = compute.list_flatten(column), np.asarray(compute.list_value_length(column))
    return _nested(values, values.null_count > 0, lengths)


def _polars(column: Any) -> np.ndarray | Lists:
    if column.null_count():
        _refuse_missing(column.is_null().to_numpy())
    if hasattr(column.dtype, "fields"):
        return read_column(column.struct.unnest())
    if not hasattr(column.dtype, "inner"):
        return (column.cast(int) if "Int128" in str(column.dtype) else column).to_numpy()
    is_list = isinstance(column.dtype, sys.modules["polars"].List)
    lengths = (column.list if is_list else column.arr).len().to_numpy()
    values = column.filter(lengths > 0).explode()
    return _nested(values, values.null_count() > 0, lengths)


def _pandas(column: Any) -> np.ndarray | Lists:
    """A NaN in a column of NumPy's floats is a value, as it is in an array."""
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _arrow(getattr(column, "array", column).__arrow_array__())
    dtype = getattr(column.dtype, "subtype", column.dtype)  # a sparse column's
    if not isinstance(dtype, np.dtype) or (dtype.kind == "O" and not hasattr(column, "levels")):
        _refuse_missing(column.isna())
    return np.asarray(column)


def _pandas_frame(frame: Any) -> np.ndarray:
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind != "O":
        return frame.to_numpy()  # with no copy, where pandas holds it as one block
    return _matrix(frame.columns, [column for _, column in frame.items()])


def _matrix(names: Any, columns: Any) -> np.ndarray:
    """A table as one array, if a common dtype holds every value."""
    arrays = []
    for name, column in zip(names, columns):
        try:
            array = read_column(column)
        except ValueError as error:
            raise ValueError(f"in its column {name!r}, {error}") from None
        objects = not isinstance(array, Lists) and array.dtype == object
        numbers = all(isinstance(x, Number) for x in array) if objects else None
        if (
            isinstance(array, Lists)
            or array.ndim != 1
            or not (numbers or array.dtype.kind in "biufc")
        ):
            advice = "give a dict of columns, and encode or drop any text, as by .cat.codes"
            raise ValueError(f"its column {name!r} is not one number a row; {advice}")
        arrays.append(array)
    matrix = np.stack([x.astype(float) if x.dtype == object else x for x in arrays], 1)
    for name, array, held in zip(names, arrays, matrix.T):
        if rounds(array, held):
            raise ValueError(
                f"its column {name!r} has integers that {matrix.dtype} cannot hold; give a dict of "
                "columns, in which each keeps its dtype"
            )
    return matrix


def rounds(given: np.ndarray, held: np.ndarray) -> bool:
    """Whether NumPy's promotion of `given` to `held` has changed an integer."""
    if held.dtype.kind not in "fc" or given.dtype.kind in "fc":
        return False
    large = np.abs(held) >= 2**53
    given, held = given[large], held[large].real
    if given.dtype == object:  # Python compares an int with a float exactly
        return any(isinstance(x, Integral) and int(x) != y for x, y in zip(given, held.tolist()))
    with np.errstate(invalid="ignore"):
        return bool((held.astype(given.dtype) != given).any())
