"""Tone mapping from HDR (PQ or HLG, as ITU-R BT.2100 defines them) to 8-bit BT.709."""

from functools import cache

import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

HDR_TRANSFERS = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67

# Luminances in cd/m².
_REFERENCE_WHITE, _HLG_PEAK, _PQ_PEAK = 203, 1000, 10_000
# Light up to this fraction of reference white is unchanged. Brighter light is compressed.
_KNEE = 0.4
_DISPLAY_GAMMA = 2.4
_MAX_CODE = 2**16 - 1
# Rows are converted in blocks whose float32 intermediates fit in the CPU cache.
_BLOCK_ROW_COUNT = 32

# Linear RGB to linear BT.709.
_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]]
)
_FROM_P3 = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]])
_GAMUT_MATRICES: dict[int, np.ndarray] = {
    ColorPrimaries.BT709: np.eye(3),
    ColorPrimaries.SMPTE432: _FROM_P3,
}


def apply_tone_mapping(codes: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert full-range RGB uint16 [H, W, 3] to uint8. Untagged `primaries` are BT.2020.

    The curve is fixed, so a pixel's result depends on no other pixel or frame.
    """
    input_table, output_table = _build_input_table(transfer), _build_output_table()
    matrix = _GAMUT_MATRICES.get(primaries, _FROM_BT2020)
    pixels = np.empty(codes.shape, np.uint8)
    for top in range(0, len(codes), _BLOCK_ROW_COUNT):
        rows = slice(top, top + _BLOCK_ROW_COUNT)
        light = cv2.transform(cv2.LUT(codes[rows], input_table), matrix)
        light.clip(0, _MAX_CODE**2, out=light)
        pixels[rows] = cv2.LUT(np.sqrt(light, out=light).astype(np.uint16), output_table)
    return pixels


@cache
def _build_input_table(transfer: int) -> np.ndarray:
    """Map each 16-bit code to display light, scaled so that `_PQ_PEAK` is `_MAX_CODE` squared."""
    signal = np.linspace(0, 1, _MAX_CODE + 1)
    if transfer == ColorTrc.SMPTE2084:
        power = signal ** (32 / 2523)
        ratio = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
        luminance = _PQ_PEAK * ratio ** (8192 / 1305)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        # The system gamma of 1.2 is applied per channel, which is exact for grays.
        luminance = _HLG_PEAK * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    return (luminance / _PQ_PEAK * _MAX_CODE**2).astype(np.float32)


@cache
def _build_output_table() -> np.ndarray:
    """Map the square root of the scaled light to an 8-bit code, through a Möbius curve."""
    light = np.linspace(0, 1, _MAX_CODE + 1) ** 2 * _PQ_PEAK / _REFERENCE_WHITE
    compressed = np.where(light <= _KNEE, light, (light - _KNEE**2) / (light + 1 - 2 * _KNEE))
    return np.rint(255 * compressed ** (1 / _DISPLAY_GAMMA)).astype(np.uint8)
