"""Carry a Parquet column through JSON's types and back, without loss.

A line holds a kept cell as JSON can: dates and times in ISO 8601, decimals as digits, binary data in base64. The plan
holds the column's Arrow type, so a Parquet file gets the column as it was, whichever format the pieces have.
"""

import base64
import datetime
import decimal
import functools
import re
import struct
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardrun.errors import missing_extra

ArrowType = Any
"""Where all the categories of a column are known, an empty array that has them stands for its type."""
Convert = Callable[[Any], Any]

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime.datetime(1970, 1, 1)
_FRACTION = re.compile(r"([^.]*)\.?(\d*)(.*)")


def arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Parquet or Arrow", "tables") from None
    return pyarrow


def encode_types(types: Mapping[str, ArrowType]) -> str:
    """Return the types of columns as text for a plan."""
    fields = [(name, each) for name, kind in types.items() if _fits_parquet(each := _without_categories(kind))]
    return base64.b64encode(arrow().schema(fields).serialize()).decode() if fields else ""


def _without_categories(kind: ArrowType) -> ArrowType:
    """Pieces have categories of their own, so neither their order nor a narrow index can be kept."""
    pa = arrow()
    kind = kind.type if isinstance(kind, pa.Array) else kind
    if not pa.types.is_dictionary(kind):
        return kind
    return pa.dictionary(pa.int32(), text) if (text := _category_type(kind)) is not None else kind.value_type


def _category_type(kind: ArrowType) -> ArrowType | None:
    """Parquet keeps categories only if they are text or bytes, and not as the views that Polars writes."""
    name = str(kind.value_type).removesuffix("_view")
    return arrow().type_for_alias(name) if name in ("string", "large_string", "binary") else None


def _fits_parquet(kind: ArrowType) -> bool:
    """An Arrow file may have types that Parquet lacks, such as unions."""
    pa = arrow()
    try:
        pa.parquet.ParquetWriter(pa.MockOutputStream(), pa.schema([("", kind)])).close()
    except pa.ArrowException:
        return False
    return True


def all_categories(columns: Sequence[Any]) -> ArrowType:
    """Return an empty array with the categories of these arrays, in the order in which they first come."""
    pa, kind = arrow(), columns[0].type
    if (text := _category_type(kind)) is None:
        return kind.value_type
    found = dict.fromkeys(value for column in columns for value in column.dictionary.to_pylist() if value is not None)
    values = pa.array(list(found), text)
    index = kind.index_type if len(values) <= 2 ** (kind.index_type.bit_width - 1) else pa.int32()
    return pa.DictionaryArray.from_arrays(pa.array([], index), values, ordered=kind.ordered)


def decode_types(text: str) -> dict[str, ArrowType]:
    if not text:
        return {}
    pa = arrow()
    return {field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))}


def common_type(types: Sequence[ArrowType]) -> ArrowType | None:
    """Return the type that Arrow widens all of these to, if there is one that Parquet has."""
    pa = arrow()
    if all(isinstance(kind, pa.Array) for kind in types) and len({kind.type.value_type for kind in types}) == 1:
        return all_categories(types)
    schemas = [pa.schema([("", _without_categories(kind))]) for kind in types]
    try:
        common = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return None
    # Arrow also widens text to binary, but a line holds text as it is, not in base64.
    texts = [str(schema[0].type).count("string") for schema in schemas]
    return common if str(common).count("string") >= max(texts) and _fits_parquet(common) else None


def to_values(column: Any) -> list[Any]:
    """Return an Arrow array as JSON's types. Raise `ValueError` or `OverflowError` if Python cannot hold a value."""
    if hasattr(column, "dictionary") and _converter(column.type, "to_json"):
        column = column.dictionary_decode()
    stored, convert = replace_leaves(column.type, _stored_type), _converter(column.type, "to_json")
    values = (column if stored == column.type else column.view(stored)).to_pylist()
    return list(map(convert, values) if convert else values)


def from_values(values: Sequence[Any], kind: ArrowType) -> Any:
    """Return an Arrow array of this type, from values as `to_values` gives them."""
    if isinstance(kind, (pa := arrow()).Array):
        from pyarrow.compute import index_in

        places = index_in(from_values(values, kind.type.value_type), kind.dictionary).cast(kind.type.index_type)
        return pa.DictionaryArray.from_arrays(places, kind.dictionary, ordered=kind.type.ordered)
    stored, convert = replace_leaves(kind, _stored_type), _converter(kind, "from_json")
    column = pa.array(list(map(convert, values)) if convert else values, stored)
    return column if stored == kind else column.view(kind)


def replace_leaves(kind: ArrowType, replace: Callable[[ArrowType], ArrowType]) -> ArrowType:
    """Return the type with the same nesting, and other types at its ends."""
    pa = arrow()

    def inner(field: Any) -> Any:
        return field.with_type(replace_leaves(field.type, replace))

    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), kind.list_size)
    lists = {pa.ListType: pa.list_, pa.LargeListType: pa.large_list}
    lists |= {pa.ListViewType: pa.list_view, pa.LargeListViewType: pa.large_list_view}
    return lists[type(kind)](inner(kind.value_field)) if type(kind) in lists else replace(kind)


def _stored_type(kind: ArrowType) -> ArrowType:
    """Return a type with the same bytes whose values Python holds exactly, such as int64 for a timestamp."""
    pa = arrow()
    if isinstance(kind, pa.BaseExtensionType):
        return replace_leaves(kind.storage_type, _stored_type)
    return pa.type_for_alias(f"int{kind.bit_width}") if hasattr(kind, "unit") or kind == pa.float16() else kind


class _Codec(NamedTuple):
    """The functions that convert a value of the stored type to JSON and back."""

    to_json: Convert
    from_json: Convert


def _converter(kind: ArrowType, direction: str) -> Convert | None:
    """Return the function for one cell, or None if cells need none."""
    pa = arrow()
    if codec := _codec(kind):
        return _or_null(getattr(codec, direction))
    if isinstance(kind, pa.BaseExtensionType):
        return _converter(kind.storage_type, direction)
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type, direction)
    if pa.types.is_struct(kind):
        fields = {field.name: found for field in kind if (found := _converter(field.type, direction))}
        return _or_null(lambda cell: cell | {name: convert(cell.get(name)) for name, convert in fields.items()})
    if pa.types.is_map(kind):
        key, item = (_converter(part, direction) or (lambda cell: cell) for part in (kind.key_type, kind.item_type))
        pair = list if direction == "to_json" else tuple
        return _or_null(lambda cell: [pair((key(one), item(other))) for one, other in cell])
    if hasattr(kind, "value_type") and (member := _converter(kind.value_type, direction)):
        return _or_null(lambda cell: list(map(member, cell)))
    return None


def _or_null(convert: Convert) -> Convert:
    return lambda cell: None if cell is None else convert(cell)


def _codec(kind: ArrowType) -> _Codec | None:
    pa = arrow()
    if hasattr(kind, "unit"):
        return _time_codec(kind)
    if pa.types.is_date(kind):
        return _Codec(datetime.date.isoformat, datetime.date.fromisoformat)
    if pa.types.is_decimal(kind):
        return _Codec(str, decimal.Decimal)
    if kind == pa.float16():
        return _Codec(
            lambda bits: struct.unpack("e", struct.pack("h", bits))[0],
            lambda number: struct.unpack("h", struct.pack("e", number))[0],
        )
    if getattr(kind, "extension_name", "") == "arrow.uuid":
        return _Codec(lambda data: str(uuid.UUID(bytes=data)), lambda text: uuid.UUID(text).bytes)
    if pa.types.is_fixed_size_binary(kind) or kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return _Codec(lambda data: base64.b64encode(data).decode(), base64.b64decode)
    return None


def _time_codec(kind: ArrowType) -> _Codec:
    """Convert timestamps, times of day or durations. Python has no nanoseconds, so it gets only the whole seconds."""
    pa = arrow()
    step, is_duration, is_time = _NANOSECONDS[kind.unit], pa.types.is_duration(kind), pa.types.is_time(kind)
    has_zone = bool(getattr(kind, "tz", None))
    epoch = _EPOCH.replace(tzinfo=datetime.UTC) if has_zone else _EPOCH
    zone = functools.cache(lambda: pa.scalar(0, kind).as_py().tzinfo)  # lazy, so an unknown zone spares null cells

    def to_json(count: int) -> str:
        seconds, rest = divmod((abs(count) if is_duration else count) * step, 10**9)
        fraction = f".{rest:09}".removesuffix("000") if rest else ""
        if is_duration:
            return f"{'-' if count < 0 else ''}PT{seconds}{fraction}S"
        moment = epoch + datetime.timedelta(seconds=seconds)
        text = (moment.astimezone(zone()) if has_zone else moment).isoformat()
        return text[11 if is_time else 0 : 19] + fraction + text[19:]

    def from_json(text: str) -> int:
        start, fraction, end = _FRACTION.findall(text)[0]
        rest = int(fraction.ljust(9, "0"))
        if is_duration:
            return (-1 if start[0] == "-" else 1) * (int(start.strip("-PTS")) * 10**9 + rest) // step
        moment = datetime.datetime.fromisoformat(f"1970-01-01T{start}{end}" if is_time else start + end)
        return ((moment - epoch) // datetime.timedelta(seconds=1) * 10**9 + rest) // step

    return _Codec(to_json, from_json)
