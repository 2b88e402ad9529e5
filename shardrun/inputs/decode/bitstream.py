"""Tell whether decoding can start at a video packet, without trusting the container's index, which may be wrong."""

from enum import Enum
from typing import Any

Role = Enum("Role", "START OPEN_START REFERENCE DISPOSABLE NO_PICTURE")
"""Decoding can begin at a START. It can at an OPEN_START too, but loses the frames that are shown before that one."""


def read_packet(codec: Any, packet: Any) -> tuple[Role, bytes]:
    """Return a packet's role, and any parameter sets that it holds. A packet that is not understood is a REFERENCE."""
    data = memoryview(packet)
    match codec.name:
        case "h264" | "hevc" if units := _nal_units(data):
            return _of_h264(units) if codec.name == "h264" else _of_hevc(units)
        case "vp9":  # for VP9 and AV1, FFmpeg's parser sets the flag from the frame's own header
            is_start = packet.is_keyframe
        case "libdav1d":  # after a skip, it needs the sequence header again, which may follow a delimiter
            is_start = packet.is_keyframe and bytes(data[:3]).removeprefix(b"\x12\0").startswith(b"\x0a")
        case name:
            is_start = name in ("mjpeg", "prores")
    return Role.START if is_start else Role.REFERENCE, b""


def _nal_units(data: memoryview) -> list[memoryview]:
    """Split a packet into NAL units, each of which follows its length in four bytes. Any other layout gives none."""
    units = []
    while 0 < (size := int.from_bytes(data[:4])) <= len(data) - 4:
        units.append(data[4 : 4 + size])
        data = data[4 + size :]
    return [] if data else units


def _of_h264(units: list[memoryview]) -> tuple[Role, bytes]:
    slices = [unit[0] for unit in units if 1 <= unit[0] & 31 <= 5]
    if slices and slices[0] & 31 == 5:
        role = Role.START
    elif any(unit[:2].hex() == "0606" and bytes(unit[3:4]) >= b"\xc0" for unit in units):  # an immediate recovery point
        role = Role.OPEN_START
    else:
        role = Role.REFERENCE if any(head >> 5 for head in slices) else Role.DISPOSABLE
    return role if slices else Role.NO_PICTURE, b"".join(unit for unit in units if unit[0] & 31 in (7, 8))


def _of_hevc(units: list[memoryview]) -> tuple[Role, bytes]:
    """Return an HEVC packet's role. It is never DISPOSABLE, since another layer may refer to a frame so marked."""
    kind = min(unit[0] >> 1 for unit in units)
    role = Role.OPEN_START if kind in (16, 21) else Role.START if 17 <= kind <= 20 else Role.REFERENCE
    return role if kind < 32 else Role.NO_PICTURE, b"".join(unit for unit in units if 32 <= unit[0] >> 1 <= 34)
