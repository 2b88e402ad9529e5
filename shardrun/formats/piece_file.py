"""The output of one piece or pack: a line for each row or file, as JSON Lines or Parquet.

Parquet needs one type for a column, and results have whatever types a handler returned. `shape_of` describes a value,
`merge` finds a shape that holds two others, and values that share none are stored as JSON text.

While Arrow writes or reads a list, it spends up to 17 bytes on each number in it, so it gets few of them at a time.
"""

import functools
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise, repeat
from typing import IO, Any, BinaryIO

from shardrun.errors import ItemError
from shardrun.formats.column_types import ArrowType, arrow, from_values, to_values
from shardrun.formats.depth import from_json
from shardrun.formats.encode import SCALAR_TYPES, extension_of, from_torch, to_json

Line = dict[str, Any]
DIGEST_FIELD = "result_digest"
"""A line has this if its result is a file, which `result` names."""
Shape = Any
"""The type of a value: a scalar's name, ["array", dtype, dimensions], ["list", shape] or {key: shape}.

It is None while there have been only nulls, and "typed" for a column that keeps its Arrow type from the input.
"""
Types = Mapping[str, ArrowType]

_SCALARS = {"bool": "bool", "int": "int64", "long": "int64", "float": "float64", "text": "string", "json": "string"}
_NARROW_FLOATS = ("float16", "float32")
_WIDER = {
    frozenset({"int", "long"}): "long",  # a long would be rounded as a float
    frozenset(_NARROW_FLOATS): "float32",
    **{frozenset({one, other}): "float" for one in ("int", "float") for other in ("float", *_NARROW_FLOATS)},
}
_NATIVE = {f"{'<' if sys.byteorder == 'little' else '>'}f{bits // 8}": f"float{bits}" for bits in (16, 32, 64)}
"""The commonest types of arrays, by `dtype.str`, since `dtype.name` is computed in Python."""
_MAX_KEYS = 256  # beyond this, keys are data, as in counts of words
_MAX_LEVELS = 32  # Arrow cannot read a column of 50 nested lists
_METADATA = b"shardrun"
_AT_ONCE = 2 << 20  # numbers of one column, or bytes


def write_piece(lines: Iterable[Line], suffix: str, like: Line | None = None, types: Types | None = None) -> bytes:
    """Return the content of a piece's file.

    `types` gives the types that are known from the input. Columns that are empty here take theirs from `like`, which
    is any good line of the job.
    """
    if extension_of(suffix) != "parquet":
        return "".join(to_json(line) + "\n" for line in lines).encode()
    stored, buffer = [storable(line) for line in lines], io.BytesIO()
    write_parquet(buffer, lambda: [stored], like, types)
    return buffer.getvalue()


def write_parquet(
    file: IO[bytes], groups: Callable[[], Iterable[list[Line]]], like: Line | None, types: Types | None
) -> None:
    """Write a piece. `groups` gives its row groups of `storable` lines, once for their types and again to write."""
    shapes: dict[str, Shape] = {}
    # Parquet's text is UTF-8, so a name with other bytes is shown escaped, and kept exactly on the side.
    exact, is_first_piece = list[list[Any]](), True
    for at, line in enumerate(chain.from_iterable(groups())):
        add_shapes(shapes, line)
        exact += [[at, name, value] for name, value in line.items() if _is_broken(value)]
        if at == 0:
            is_first_piece = not line.get("row")
    for name, value in storable(like or {}).items():
        if shapes.get(name) is None:
            shapes[name] = shape_of(value)
    # Readers of a folder take the first file's types, and can turn the null type into any other, but not back.
    if shapes.get("result") is None and is_first_piece:
        shapes["result"] = ["array", "float32", 1]
    shapes = in_order(shapes | dict.fromkeys(types or (), "typed"))
    write_groups(file, groups(), shapes, types or {}, {_METADATA: json.dumps({"shapes": shapes, "exact": exact})})


def write_groups(
    file: IO[bytes], groups: Iterable[list[Line]], shapes: dict[str, Shape], types: Types, metadata: Any = None
) -> None:
    """Write a Parquet file with these columns. Each list of lines is a row group, or for large arrays several."""
    schema = _to_table([], shapes, types).replace_schema_metadata(metadata).schema
    # Each row group tries a dictionary anew, which for floats only costs time and space, so it must give up early.
    with arrow().parquet.ParquetWriter(file, schema, dictionary_pagesize_limit=16 << 10) as writer:
        for lines in groups:
            table = _to_table(lines, shapes, types)
            numbers = max(_numbers_in(chunk) for column in table.columns for chunk in column.chunks)
            writer.write_table(table, _rows_at_once(len(table), numbers))


def _numbers_in(column: Any) -> int:
    if arrow().types.is_struct(column.type):
        return max(map(_numbers_in, column.flatten()), default=0)
    return _numbers_in(column.values) if hasattr(column, "values") else len(column)


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, rows * _AT_ONCE // max(size, 1))


def read_piece_file(file: BinaryIO, suffix: str) -> Iterator[Line]:
    """Yield a piece's lines, or raise `ItemError` if it is damaged. Arrays in Parquet come back as NumPy's."""
    try:
        yield from _read_parquet(file) if extension_of(suffix) == "parquet" else _read_json_lines(file)
    except (ValueError, OSError, RecursionError) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):  # the storage's, not Arrow's
            raise
        raise ItemError(f"The piece is damaged: {error}") from None


def count_lines(file: BinaryIO, suffix: str) -> int:
    if extension_of(suffix) == "parquet":
        return int(arrow().parquet.ParquetFile(file).metadata.num_rows)
    return sum(block.count(b"\n") for block in iter(lambda: file.read(4 << 20), b""))


def _read_json_lines(file: Any) -> Iterator[Line]:
    with io.BufferedReader(file, 4 << 20) as lines:
        yield from (from_json(line, 1) for line in lines)


def _read_parquet(file: BinaryIO) -> Iterator[Line]:
    reader = arrow().parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    notes = json.loads((reader.schema_arrow.metadata or {}).get(_METADATA, b"{}"))
    if "shapes" not in notes:
        raise ValueError("shardrun did not write it")
    exact = {(at, name): value for at, name, value in notes["exact"]}
    shapes = notes["shapes"]
    rows = (zip(*map(_from_column, batch.columns, shapes.values()), strict=True) for batch in _batches(reader))
    for at, row in enumerate(chain.from_iterable(rows)):
        line = {name: exact.get((at, name), value) for name, value in zip(shapes, row, strict=True)}
        del line["error" if line["error"] is None else "result"]
        yield line


def _batches(reader: Any) -> Iterator[Any]:
    """Yield the rows in batches of a bounded size. Earlier releases wrote a whole piece as one row group."""
    for at, group in enumerate(map(reader.metadata.row_group, range(reader.num_row_groups))):
        size = max(group.total_byte_size, *(group.column(each).num_values for each in range(group.num_columns)))
        yield from reader.iter_batches(min(256, _rows_at_once(group.num_rows, size)), [at], use_threads=False)


def storable(value: Any) -> Any:
    """Return the value as JSON's types and NumPy's arrays and floats, or raise `ItemError` if no file can hold it."""
    if type(value) in SCALAR_TYPES or (type(value).__name__ == "ndarray" and value.ndim and value.dtype.str in _NATIVE):
        return value
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        return {key: storable(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [storable(member) for member in value]
    import numpy as np

    value = from_torch(value)
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8
    if is_numeric and not np.ma.is_masked(value):  # `asarray` would bring out what lies under a mask
        array = np.asarray(value, value.dtype.name)
        if array.ndim:
            return array
        return array[()] if array.dtype.name in _NARROW_FLOATS else array.item()
    return json.loads(to_json(value))


def shape_of(value: Any, level: int = 0) -> Shape:
    """Describe a `storable` value."""
    if value is None:
        return None
    if isinstance(value, str):
        return "text"
    if isinstance(value, bool | float):
        return type(value).__name__
    if isinstance(value, int):
        if abs(value) <= 2**53:
            return "int"
        return "long" if abs(value) < 2**63 else "json"
    if level == _MAX_LEVELS:
        return "json"
    if isinstance(value, list):
        return ["list", functools.reduce(merge, map(shape_of, value, repeat(level + 1)), None)]
    if isinstance(value, dict):
        is_record = len(value) <= _MAX_KEYS and not any(map(_is_broken, value))
        return {key: shape_of(member, level + 1) for key, member in value.items()} if is_record else "json"
    dtype = _NATIVE.get(value.dtype.str) or value.dtype.name
    return ["array", dtype, value.ndim] if value.ndim else dtype


def merge(one: Shape, other: Shape) -> Shape:
    """Return a shape that holds the values of both without loss."""
    if one == other or other is None:
        return one
    if one is None:
        return other
    if type(one) is not type(other):
        return "json"
    if isinstance(one, str):
        return _WIDER.get(frozenset({one, other}), "json")
    if isinstance(one, dict):
        merged = {key: merge(one.get(key), other.get(key)) for key in one | other}
        return merged if len(merged) <= _MAX_KEYS else "json"
    if one[0] == other[0] == "array" and one[2] == other[2] and _family(one[1]) == _family(other[1]):
        return max(one, other, key=lambda shape: int(shape[1].removeprefix(_family(shape[1]))))
    inner = merge(_member(one), _member(other))
    return "json" if inner == "json" else ["list", inner]


def _family(dtype: str) -> str:
    return dtype.rstrip("0123456789")


def _member(shape: Shape) -> Shape:
    """Return the shape of what a list or an array holds."""
    if shape[0] == "list":
        return shape[1]
    _, dtype, dimensions = shape
    if dimensions > 1:
        return ["array", dtype, dimensions - 1]
    if dtype in _NARROW_FLOATS:
        return dtype
    return {"int64": "long", "uint64": "json"}.get(dtype, _family(dtype).removeprefix("u"))


def add_shapes(shapes: dict[str, Shape], line: Line) -> None:
    for name, value in line.items():
        shapes[name] = merge(shapes.get(name), shape_of(value))


def in_order(shapes: dict[str, Shape]) -> dict[str, Shape]:
    """Put the columns in their usual order. `result` and `error` are always there, so that all files agree."""
    names: list[str] = [name for name in ("item", "row") if name in shapes]
    names += [name for name in shapes if name not in ("item", "row", "result", "error")]
    ends = {"result": shapes.get("result"), "error": shapes.get("error") or "text"}
    return {name: "text" if shapes[name] is None else shapes[name] for name in names} | ends


def _to_table(lines: Sequence[Line], shapes: dict[str, Shape], types: Types) -> Any:
    columns = []
    for name, shape in shapes.items():
        values = [line.get(name) for line in lines]
        columns.append(from_values(values, types[name]) if name in types else _to_column(values, shape))
    return arrow().table(columns, names=[_escaped(name) for name in shapes])


def _to_column(values: list[Any], shape: Shape) -> Any:
    import numpy as np

    pa = arrow()
    if shape is None:
        return pa.nulls(len(values))
    if shape in ("json", {}):  # Parquet has no struct without fields
        return pa.array([None if value is None else to_json(value) for value in values], pa.string())
    if shape == "text":
        return pa.array([value and _escaped(value) for value in values], pa.string())
    if shape in (*_NARROW_FLOATS, "float"):  # Arrow does not convert NumPy's scalars to a float of another width
        numbers = np.array([0 if value is None else value for value in values], _SCALARS.get(shape, shape))
        return pa.array(numbers, mask=np.array([value is None for value in values], bool))
    if isinstance(shape, str):
        return pa.array(values, pa.type_for_alias(_SCALARS[shape]))
    missing = pa.array([value is None for value in values], pa.bool_())
    if isinstance(shape, dict):
        fields = [_to_column([(value or {}).get(key) for value in values], inner) for key, inner in shape.items()]
        return pa.StructArray.from_arrays(fields, list(shape), mask=missing)
    present = [value for value in values if value is not None]
    if shape[0] == "array":
        members = pa.array(np.concatenate([np.empty(0, shape[1]), *(value.ravel() for value in present)]))
        sides = np.array([value.shape for value in present], np.int64).reshape(-1, shape[2])
        for axis in reversed(range(1, shape[2])):
            lengths = sides[:, axis].repeat(sides[:, :axis].prod(axis=1))
            members = pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), members)
    else:
        lists = (value.tolist() if getattr(value, "ndim", 0) == 1 else value for value in present)
        members = _to_column(list(chain.from_iterable(lists)), shape[1])
    offsets = accumulate((0 if value is None else len(value) for value in values), initial=0)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), members, mask=missing)


def _from_column(column: Any, shape: Shape) -> list[Any]:
    if shape in ("json", {}):
        return [text and from_json(text.encode()) for text in column.to_pylist()]
    if shape == "typed":
        return to_values(column)
    values: list[Any]
    if shape in _NARROW_FLOATS:
        values = list(column.to_numpy(zero_copy_only=False))
    elif shape is None or isinstance(shape, str):
        return list(column.to_pylist())
    elif isinstance(shape, dict):
        fields = map(_from_column, column.flatten(), shape.values())
        values = [dict(zip(shape, row, strict=True)) for row in zip(*fields, strict=True)]
    elif shape[0] == "array":
        values = _arrays_in(column, shape[2])
    else:
        members = _from_column(column.values, shape[1])
        values = [members[start:end] for start, end in pairwise(column.offsets.to_pylist() if len(column) else ())]
    return [value if valid else None for value, valid in zip(values, column.is_valid().to_pylist(), strict=True)]


def _arrays_in(column: Any, dimensions: int) -> list[Any]:
    """Return an array for each cell of nested lists, with no Python object for the lists inside it."""
    import numpy as np

    ends, sides = np.arange(len(column) + 1), []
    for _ in range(dimensions):
        inner = column.offsets.to_numpy()[ends] if len(column) else 0 * ends
        sides.append((np.diff(inner) // np.maximum(np.diff(ends), 1)).tolist())
        ends, column = inner, column.values
    numbers, spans = column.to_numpy(zero_copy_only=False), pairwise(ends.tolist())
    return [numbers[start:end].reshape(shape).copy() for (start, end), *shape in zip(spans, *sides, strict=True)]


def _escaped(text: str) -> str:
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _is_broken(value: Any) -> bool:
    return isinstance(value, str) and _escaped(value) != value
