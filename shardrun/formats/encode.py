"""A result as the bytes of its output file. The suffix picks the format, and nothing is ever pickled.

NumPy and Pillow are imported where they are used, and torch never: if a result is a tensor, it is already loaded.
"""

import dataclasses
import enum
import io
import json
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Set, ValuesView
from typing import Any

from shardrun.errors import ItemError
from shardrun.formats.depth import TOO_DEEP, check_depth
from shardrun.item import Item
from shardrun.util.logs import log

SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
TEXT_EXTENSIONS = ("txt", "md", "srt", "vtt")
_BYTES = (bytes, bytearray, memoryview)
_OR_SAVE = "or give the handler a save(result, item, path) method."


def encode(result: Any, suffix: str) -> bytes:
    """Return the content of the output file, or raise an `ItemError` that says what to return instead."""
    if isinstance(result, _BYTES):
        return bytes(result)
    encoder = _ENCODERS.get(extension_of(suffix))
    if encoder is None:
        known = ", ".join(f".{extension}" for extension in _ENCODERS)
        known += ", make a table of all results with `shardrun collect`" * (extension_of(suffix) in ("csv", "tsv"))
        raise _refusal(_describe(result), repr(suffix), f"Return bytes, use one of the suffixes {known}")
    return encoder(result)


def can_encode(suffix: str) -> bool:
    return extension_of(suffix) in _ENCODERS


def to_json(value: Any) -> str:
    """Return one line of valid JSON, which can always be encoded as UTF-8."""
    try:
        text = _JSON.encode(value)
    except (TypeError, ValueError, RecursionError):  # odd keys and NaN, for which the fast encoder has no hook
        try:
            text = _JSON.encode(_plain(value))
        except RecursionError:
            raise ItemError(TOO_DEEP) from None
    return _as_one_line(text)


def to_exact_json(value: Any) -> str | None:
    """As `to_json`, but return None for a value that has anything in it that JSON lacks, such as an array or NaN."""
    try:
        return _as_one_line(_EXACT_JSON.encode(value))
    except (TypeError, ValueError, RecursionError):
        return None


def _as_one_line(text: str) -> str:
    if text.isascii():
        return text
    # Bytes of a file name that are not UTF-8 become \udcXX, which Python reads back as the same name.
    text = text.encode("utf-8", "backslashreplace").decode()
    # Legal in a JSON string, but `str.splitlines` would break a line of JSON Lines at them.
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def extension_of(suffix: str) -> str:
    return suffix.rpartition(".")[2].lower()


def _describe(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"an array of {value.dtype} with shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _refusal(what: str, target: str, fix: str) -> ItemError:
    return ItemError(f"Cannot write {what} as {target}.\n{fix}, {_OR_SAVE}")


def is_a(value: Any, module: str, name: str) -> bool:
    """Do `isinstance` without importing the class. If its module was never loaded, it has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _simplify(value: Any) -> Any:
    """Take one step from a value that JSON does not know towards one that it does."""
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
        if value.dtype.kind in "mM":  # `tolist` would give bare nanoseconds
            return value.astype(str).tolist()
        return (value.astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Item):  # its path may be a temporary copy
        return value.name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if is_a(value, "pandas", "Series") and value.index.inferred_type == "string" and value.index.is_unique:
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, ValuesView | range | deque):
        return list(value)
    if isinstance(value, Set):
        return _in_order(value)
    if is_a(value, "datetime", "date") or is_a(value, "datetime", "time"):
        return value.isoformat()
    if is_a(value, "decimal", "Decimal") or is_a(value, "uuid", "UUID"):
        return str(value)
    if hasattr(value, "tolist") and not isinstance(value, (*_BYTES, type)):  # torch on any device, JAX, CuPy, pandas
        return value.tolist()
    raise _refusal(_describe(value), "JSON", "Return dicts, lists, strings, numbers and arrays, use another suffix")


def _in_order(values: Set[Any]) -> list[Any]:
    """Sort a set. Its own order differs between processes, and the same input should give the same file."""
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=repr)


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        log.warning("A result holds NaN or infinity, which JSON lacks. They are written as null.", extra={"once": True})
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        plain = {_key(key): _plain(member) for key, member in value.items()}
        if len(plain) < len(value):
            raise _refusal("a dict with two keys that are spelled alike", "JSON", "Use distinct strings as keys")
        return plain
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    return _plain(_simplify(value))


def _key(key: Any) -> str:
    if isinstance(key, str):
        return key
    if key is None or isinstance(key, int | float):
        return json.dumps(key)
    if isinstance(key, tuple | list | dict):
        raise _refusal(f"the dict key {key!r}", "JSON", "Use strings or numbers as keys")
    return _key(_simplify(key))


_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, default=_simplify)
_EXACT_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False)


def from_torch(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [from_torch(member) for member in value]
    if not is_a(value, "torch", "Tensor"):
        return value
    torch = sys.modules["torch"]
    if value.is_floating_point() and value.dtype not in (torch.float16, torch.float32, torch.float64):
        value = value.float()  # NumPy has no bfloat16 or float8, and float32 holds them exactly
    return value.numpy(force=True)


def _array(value: Any, target: str, fix: str) -> Any:
    import numpy as np

    try:
        array = np.asarray(from_torch(value))
    except ValueError:
        raise _refusal("arrays or lists of different lengths", target, fix) from None
    if array.dtype.hasobject:  # only pickle could store it
        raise _refusal(_describe(value), target, fix)
    return array


def _json(result: Any) -> bytes:
    return check_depth((to_json(result) + "\n").encode())


def _txt(result: Any) -> bytes:
    if not isinstance(result, str):
        raise _refusal(_describe(result), ".txt", "Return a string, use the suffix .json")
    try:
        return result.encode("utf-8", "surrogateescape")  # a file's name keeps its own bytes
    except UnicodeEncodeError:
        return result.encode("utf-8", "backslashreplace")


def _npy(result: Any) -> bytes:
    import numpy as np

    buffer = io.BytesIO()
    np.save(buffer, _array(result, ".npy", "Return one array, use .npz for a dict of arrays"), allow_pickle=False)
    return buffer.getvalue()


def _npz(result: Any) -> bytes:
    """Zip the arrays by hand, since `np.savez` mistakes one that is called "file" for its own argument."""
    import zipfile

    if not isinstance(result, Mapping):
        raise _refusal(_describe(result), ".npz", "Return a dict of arrays, use .npy for one array")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, value in result.items():
            array = _array(value, f"{name!r} in an .npz", "Return a dict of arrays")
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array))
    return buffer.getvalue()


def _png(result: Any) -> bytes:
    from PIL import Image

    image = result if isinstance(result, Image.Image) else None
    if image is None or image.mode in ("I", "F"):
        image = Image.fromarray(_pixels(result))
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"):
        raise _refusal(f"an image of mode {image.mode}", ".png", "Return image.convert('RGB')")
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _pixels(result: Any) -> Any:
    """Keep every value as it is, in 8 bits where they fit and in 16 otherwise. True is 1, a class index like any."""
    array = _array(result, ".png", "Return a Pillow image or an array of integers")
    what = _describe(array)
    if array.dtype.kind not in "biu":
        raise _refusal(what, ".png", "Return integers (class indices, or pixels from 0 to 255), use .npy for floats")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    elif array.ndim == 3 and array.shape[0] == 1 and array.shape[2] > 4:
        array = array[0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise _refusal(what, ".png", "Return the shape (height, width) or (height, width, 3), channels last")
    low, high, most = int(array.min()), int(array.max()), 65535 if array.ndim == 2 else 255
    if low < 0 or high > most:
        raise _refusal(f"values from {low} to {high}", ".png", f"Keep them from 0 to {most}, use .npy")
    is_deep = high > 255 or (array.ndim == 2 and array.dtype.name == "uint16")
    return array.astype("uint16" if is_deep else "uint8", copy=False)


_ENCODERS: dict[str, Callable[[Any], bytes]]
_ENCODERS = {"json": _json, "npy": _npy, "npz": _npz, "png": _png} | dict.fromkeys(TEXT_EXTENSIONS, _txt)
