"""Tone-map HDR frames to sRGB, with BT.2100's curves and BT.2408's white of 203 nits."""

from functools import cache

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL.ImageFilter import Color3DLUT

HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]
_TO_SRGB = {ColorPrimaries.BT709: np.eye(3).tolist(), ColorPrimaries.SMPTE432: _FROM_P3}
_STEPS, _WHITE_NITS, _KNEE = 65, 203, 0.75


@cache
def tone_map(curve: ColorTrc, primaries: ColorPrimaries) -> Color3DLUT:
    """Return a table that keeps colours up to the knee, and squeezes the brighter ones in above it."""
    signal = np.indices((_STEPS,) * 3).T / (_STEPS - 1)
    if curve == ColorTrc.SMPTE2084:
        power = signal ** (1 / 78.84375)
        nits = 10000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene * (scene @ [[0.2627], [0.678], [0.0593]]) ** 0.2
    light = nits / _WHITE_NITS @ np.transpose(_TO_SRGB.get(primaries, _FROM_BT2020))
    peak = light.max(axis=-1, keepdims=True).clip(_KNEE)
    light = light.clip(0) / peak * (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE))
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Color3DLUT(_STEPS, srgb.astype(np.float32, order="C"))
