"""Making fields of a loader's data, each in the form that its batches will have."""

from collections.abc import Sequence
from typing import Any

from tritonops._core.convert import Convert
from tritonops._core.converted import suited
from tritonops._core.ragged import Pack, Pad
from tritonops._ops.read.field import Dense, Field
from tritonops._ops.read.ragged import PaddedRows
from tritonops.data._fields import Fields, option_per_field
from tritonops.data._loader.sources import Concat, as_field, as_ragged, holds_lists, shown_dtype


def fields_of(data: Fields) -> Fields:
    """With a `Field` for each value. One that is given twice is read once."""
    fields: dict[int, Field] = {}
    for name, value in zip(data.names, data.values):
        if id(value) not in fields:
            fields[id(value)] = as_field(value, name)
    read = [fields[id(value)] for value in data.values]
    return data._replace(values=read, given=data.given or data.values)


def with_ways(data: Fields, ragged: Any) -> Fields:
    """With each ragged field padded or packed. A dense one becomes ragged if it is named.

    A lone `Pad` or `Pack` names every column of lists, whatever their lengths happen to be.
    """
    ways = [ragged if holds_lists(x) else None for x in data.values]
    if not (isinstance(ragged, (Pad, Pack)) and any(ways)):
        if isinstance(ragged, (Pad, Pack)) and len(ways) > 1:
            raise ValueError(
                f"ragged is {ragged}, but no field has rows of differing length or holds lists; "
                "name the fields, in the structure of data"
            )
        ways = option_per_field(ragged, data, (Pad, Pack), "ragged")
    fields = list(data.values)
    for i, (name, field, way) in enumerate(zip(data.names, fields, ways)):
        if way and not isinstance(field, (PaddedRows, Dense)):
            raise ValueError(f"ragged names {name}, whose rows all have one length; leave it out")
        if way:
            rows = field if isinstance(field, PaddedRows) else as_ragged(field.tensors[0], name)
            fields[i] = rows.padded(way, name)
    return data._replace(values=fields)


def converts_of(data: Fields, convert: Any) -> Sequence[Convert | None]:
    """Each field's. A Hugging Face format's dtype is one too, so the rows are held as stored."""
    converts = option_per_field(convert, data)
    for i, (name, field, given) in enumerate(zip(data.names, data.values, data.given)):
        if converts[i]:
            columns = given._names if isinstance(given, Concat) else None
            converts[i] = suited(converts[i], given, name, columns)
        elif (shown := shown_dtype(field.tensors[-1])) != field.tensors[-1].dtype:
            converts[i] = Convert(shown)
    return converts
