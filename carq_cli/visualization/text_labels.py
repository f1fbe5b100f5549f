"""Renders the text labels of an overlay, and positions them clear of other objects."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]

# A package and the font file in it. DejaVu has Latin, Greek and Cyrillic, and Noto has Chinese,
# Japanese and Korean.
_DEFAULT_FONT = "matplotlib", "mpl-data/fonts/ttf/DejaVuSans.ttf"
_CJK_FONT = "noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf"
_LABEL_OWNER = 255
"""The value of a label's pixels in the map of owners."""
MAX_OWNER = _LABEL_OWNER - 1


class Label(NamedTuple):
    """The label of one object."""

    images: Sequence[np.ndarray]
    """RGB [h, w, 3] in order of preference: the full text, then shorter ones."""
    box: tuple[int, int, int, int]
    """The left, top, width and height of the object."""
    owner: int
    """The value of the object's pixels in the map of owners, or 0 for stuff, which has none."""


@lru_cache(maxsize=1024)
def render_label(text: str, color: Color, size: int, is_filled: bool) -> np.ndarray:
    """Render `text` at font `size` as RGB [h, w, 3], on `color` if `is_filled`, else on gray."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    text = text if len(text) <= 40 else f"{text[:30]}…{text[-9:]}"
    is_dark = np.dot(color, (0.299, 0.587, 0.114)) < 120
    background, foreground = (
        (color, "white" if is_dark else "black") if is_filled else ((48, 48, 48), "white")
    )
    runs = [
        ("".join(characters), _load_font(*(_CJK_FONT if is_cjk else _DEFAULT_FONT), size))
        for is_cjk, characters in groupby(text, _is_cjk)
    ]
    lefts = np.cumsum([3, *(font.getlength(run) for run, font in runs)])
    ascent, descent = _load_font(*_DEFAULT_FONT, size).getmetrics()
    label = Image.new("RGB", (int(lefts[-1]) + 3, ascent + descent), background)
    for (run, font), left in zip(runs, lefts, strict=False):
        ImageDraw.Draw(label).text((left, ascent), run, foreground, font, anchor="ls")
    return np.asarray(label)


def _is_cjk(character: str) -> bool:
    """Return whether `character` is East Asian: wide, fullwidth or halfwidth, but not a symbol."""
    is_east_asian = unicodedata.east_asian_width(character) in ("W", "F", "H")
    return is_east_asian and unicodedata.category(character) != "So"


@lru_cache
def _load_font(package: str, relative_path: str, size: int) -> ImageFont.FreeTypeFont:
    """Load the font at `relative_path` in `package`, without the cost of importing the package."""
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None, f"{package} is not installed"
    return ImageFont.truetype(Path(spec.origin).parent / relative_path, size)


def draw_labels(image: np.ndarray, labels: Sequence[Label], owners: np.ndarray) -> None:
    """Draw `labels` on the RGB `image` [H, W, 3], each where it covers the least of other objects.

    `owners` is uint8 [H, W]: 0 for the background, and each `Label.owner` on its object. It is
    modified.
    """
    for label in labels:
        choices = []
        for pixels, window in _iter_candidates(label, *owners.shape):
            covered = owners[window]
            covered_count = np.count_nonzero(covered)
            own_count = np.count_nonzero(covered == label.owner) if label.owner else 0
            # Covering its own object is better than shortening the text.
            cost = covered_count - own_count, -pixels.shape[1], own_count
            choices.append((cost, pixels, window))
            if not covered_count:
                break
        _, pixels, window = min(choices, key=itemgetter(0))
        image[window], owners[window] = pixels, _LABEL_OWNER


def _iter_candidates(
    label: Label, image_height: int, image_width: int
) -> Iterator[tuple[np.ndarray, tuple[slice, slice]]]:
    """Yield each image of `label` with each window that it may fill, in order of preference."""
    left, top, width, height = label.box
    for pixels in label.images:
        pixels = pixels[:image_height, :image_width]
        label_height, label_width = pixels.shape[:2]
        center, middle = left + (width - label_width) // 2, top + (height - label_height) // 2
        above, below = top - label_height - 1, top + height + 1
        for x, y in [
            *((x, y) for y in (above, below) for x in (center, left, left + width - label_width)),
            (left + width + 1, middle),
            (left - label_width - 1, middle),
            (center, middle),
        ]:
            x = min(max(x, 0), image_width - label_width)
            y = min(max(y, 0), image_height - label_height)
            yield pixels, np.s_[y : y + label_height, x : x + label_width]
