"""Tell from a video packet's own bytes whether decoding can start there. A container's index may be wrong about it."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

Role = Enum("Role", "START OPEN_START REFERENCE DISPOSABLE NO_PICTURE")
"""Nothing after a START needs an earlier packet. After an OPEN_START, only the frames that are shown before it do."""


def read_packet(codec: Any, packet: Any) -> tuple[Role, bytes]:
    """Return its role, and any parameter sets that it holds. What is not understood is a REFERENCE."""
    data = memoryview(packet)
    match codec.name:
        case "h264" | "hevc" if units := _nal_units(data):
            return _of_h264(units) if codec.name == "h264" else _of_hevc(units)
        case "vp9":
            is_start = data[0] & 0xCE == 0x82 and data[1:4].hex() == "498342"  # a shown key frame, and its sync code
        case "libdav1d":
            heads = dict(reversed(list(_obus(data))))
            is_start = 1 in heads and heads.get(3, heads.get(6, 0)) >> 4 == 1  # a sequence header, a shown key frame
        case name:
            is_start = name in ("mjpeg", "prores")
    return Role.START if is_start else Role.REFERENCE, b""


def _nal_units(data: memoryview) -> list[memoryview]:
    """Return none unless the packet is exactly a row of units, each after its length in four bytes."""
    units = []
    while 0 < (size := int.from_bytes(data[:4])) <= len(data) - 4:
        units.append(data[4 : 4 + size])
        data = data[4 + size :]
    return [] if data else units


def _of_h264(units: list[memoryview]) -> tuple[Role, bytes]:
    slices = [unit[0] for unit in units if 1 <= unit[0] & 31 <= 5]
    if slices and slices[0] & 31 == 5:
        role = Role.START
    elif any(unit[:2].hex() == "0606" and bytes(unit[3:4]) >= b"\xc0" for unit in units):  # an exact recovery, at once
        role = Role.OPEN_START
    else:
        role = Role.REFERENCE if any(head >> 5 for head in slices) else Role.DISPOSABLE
    return role if slices else Role.NO_PICTURE, b"".join(unit for unit in units if unit[0] & 31 in (7, 8))


def _of_hevc(units: list[memoryview]) -> tuple[Role, bytes]:
    """No frame is disposable here, since one that is marked so may still be another layer's reference."""
    kind = min(unit[0] >> 1 for unit in units)
    role = Role.OPEN_START if kind in (16, 21) else Role.START if 17 <= kind <= 20 else Role.REFERENCE
    return role if kind < 32 else Role.NO_PICTURE, b"".join(unit for unit in units if 32 <= unit[0] >> 1 <= 34)


def _obus(data: memoryview) -> Iterator[tuple[int, int]]:
    """Yield the type and the first byte of each of AV1's units."""
    while len(data) > 2:
        at, size = 1 + (data[0] >> 2 & 1), 0
        for count, byte in enumerate(data[at : at + 8], 1):
            size |= (byte & 127) << 7 * (count - 1)
            if byte < 128:
                break
        yield data[0] >> 3, int.from_bytes(data[at + count : at + count + 1])
        data = data[at + count + size :] if data[0] & 2 else data[:0]
