"""The columns and tables of pandas, polars, Arrow and Hugging Face, as exact NumPy arrays.

None of these libraries is imported: a value of theirs says where it is from, and converts itself.
"""

import sys
from numbers import Integral, Number
from typing import Any, NamedTuple

import numpy as np

_LIBRARIES = frozenset({"pandas", "polars", "pyarrow", "datasets"})


class Lists(NamedTuple):
    """A column whose rows differ in length."""

    values: np.ndarray  # the rows, one after another
    lengths: np.ndarray


def library_of(value: Any) -> str | None:
    packages = (str(kind.__module__).partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def is_hugging_face_dataset(value: Any) -> bool:
    return library_of(value) == "datasets" and hasattr(value, "with_format")


def dataset_columns(dataset: Any, name: str) -> dict[str, Any]:
    """The columns that a Hugging Face `Dataset` shows, as Arrow's where they can be."""
    shown = getattr(dataset, "format", None)
    if not isinstance(shown, dict) or shown.get("type") in ("custom", "") or "columns" not in shown:
        raise TypeError(
            f"{name} is a Hugging Face {type(dataset).__name__} that is streamed, has splits or "
            "has a transform; give one split as it is stored, or use DeviceDataLoader.from_dataset"
        )
    names = dataset.column_names if shown["output_all_columns"] else shown["columns"]
    table = dataset.with_format("arrow", columns=names)[:]
    # A format rounds float64 unasked, so it is used only for its `dtype`, and to decode images.
    formatted = [
        name
        for name in shown["columns"]
        if "dtype" in shown["format_kwargs"] or getattr(dataset.features[name], "decode", False)
    ]
    return {name: dataset[name] if name in formatted else table[name] for name in names}


def read_column(value: Any) -> np.ndarray | Lists:
    """Raises `ValueError` for a missing value, and for one that the result could not hold."""
    library = library_of(value)
    if library == "datasets" and hasattr(value, "column_name"):  # `dataset[name]`
        source, name = value.source, value.column_name
        stored = is_hugging_face_dataset(source) and source.format["type"] is None
        if stored and not getattr(source.features[name], "decode", False):
            return _arrow(source.with_format("arrow")[name])
    if library == "datasets" and hasattr(value, "table"):
        return read_column(value.table)
    if library == "pyarrow":
        if hasattr(value, "column_names"):
            return _matrix(value.column_names, value.columns)
        return _arrow(value) if hasattr(value, "null_count") else np.asarray(value)
    if library == "polars" and hasattr(value, "get_columns"):
        return _matrix(value.columns, value.get_columns())
    if library == "polars" and hasattr(value, "is_null"):
        return _polars(value)
    if library == "pandas" and hasattr(value, "columns"):
        return _pandas_frame(value)
    return _pandas(value) if library == "pandas" and hasattr(value, "isna") else np.asarray(value)


def _refuse_missing(missing: Any) -> None:
    if (missing := np.asarray(missing)).any():
        raise ValueError(f"row {missing.argmax()} has no value; fill it in, or drop the row")


def _nested(values: np.ndarray | Lists, lengths: np.ndarray) -> np.ndarray | Lists:
    if isinstance(values, Lists):
        row = np.searchsorted(lengths.cumsum(), (values.lengths != values.lengths[0]).argmax() + 1)
        raise ValueError(f"row {row} holds lists of another length; only the outer one may vary")
    if len(lengths) and (lengths != lengths[0]).any():
        return Lists(values, lengths)
    return values.reshape(len(lengths), int(lengths[:1].sum()), *values.shape[1:])


def _inner(read: Any, values: Any, missing: Any, lengths: np.ndarray) -> np.ndarray | Lists:
    """A list column, from its flat `values`. `missing` marks the nulls among those, or is None."""
    if missing is not None:
        row = np.searchsorted(lengths.cumsum(), np.asarray(missing).argmax() + 1)
        raise ValueError(f"row {row} holds a null; fill it in, or drop the row")
    return _nested(read(values), lengths)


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
    return _inner(_arrow, values, values.is_null() if values.null_count else None, lengths)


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
    return _inner(
        _polars, values, values.is_null().to_numpy() if values.null_count() else None, lengths
    )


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
            raise ValueError(f"its column {name!r} is not one number a row; give a dict of columns")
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
