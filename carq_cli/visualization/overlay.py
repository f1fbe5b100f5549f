"""Drawing masks, outlines and labels on a frame. All work is confined to each mask's box."""

import colorsys
from collections.abc import Mapping

import cv2
import numpy as np

from carq_cli.annotations import Video
from carq_cli.mask import Mask, crop_mask
from carq_cli.visualization.text_labels import MAX_OWNER, Color, Label, draw_labels, render_label

# Fixed colors make the common stuff classes easy to recognize.
STUFF_COLORS = {
    "sky": (90, 190, 255),
    "water": (0, 70, 255),
    "tree": (0, 130, 40),
    "grass": (150, 255, 40),
    "road": (150, 60, 200),
    "pavement": (255, 110, 220),
    "floor": (255, 220, 60),
    "building": (255, 90, 30),
    "wall": (0, 220, 200),
}


def generate_color(number: int) -> Color:
    """Return the RGB color for the id `number`. Consecutive hues are a golden angle apart."""
    hue = (0.33 + number * 0.618034) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.9, 0.65, 1.0)[number % 3], 255)
    return int(red), int(green), int(blue)


def draw_masks(image: np.ndarray, masks: Mapping[int, Mask], video: Video) -> None:
    """Draw `masks`, by track id of `video`, on the RGB uint8 `image` [H, W, 3], in place.

    Masks are scaled to the size of `image`. Things are outlined, and drawn over stuff.
    """
    categories = {each.id: each for each in video.categories}
    track_categories = {id: categories[video.tracks[id].category_id] for id in masks}
    short_side = min(image.shape[:2])
    font_size = max(11, short_side // 40)
    labels: list[Label] = []
    stuff_labels: list[Label] = []
    owners = np.zeros(image.shape[:2], np.uint8)
    for id in sorted(masks, key=lambda id: track_categories[id].isthing):
        category = track_categories[id]
        color = (
            generate_color(id)
            if category.isthing
            else STUFF_COLORS.get(category.name, generate_color(category.id))
        )
        mask_pixels, left, top = _crop_scaled_mask(masks[id], image.shape[1], image.shape[0])
        height, width = mask_pixels.shape
        window = np.s_[top : top + height, left : left + width]
        region = image[window]
        opacity = 0.45 if category.isthing else 0.25
        blend = np.column_stack([np.eye(3) * (1 - opacity), np.multiply(color, opacity)])
        cv2.copyTo(cv2.transform(region, blend), mask_pixels, region)
        if category.isthing:
            outlines, _ = cv2.findContours(
                mask_pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top)
            )
            cv2.drawContours(image, outlines, -1, color, 1 + short_side // 700, cv2.LINE_AA)
            owner = len(labels) % MAX_OWNER + 1
            cv2.copyTo(mask_pixels * owner, mask_pixels, owners[window])
            texts = f"{category.name} {id}", str(id)
            images = [render_label(text, color, font_size, True) for text in texts]
            labels.append(Label(images, (left, top, width, height), owner))
            continue
        label = render_label(category.name, color, font_size, False)
        if cv2.countNonZero(mask_pixels) > 4 * label.shape[0] * label.shape[1]:
            # A concave region may not contain its center, so use the point farthest from its edge.
            coarse = np.pad(mask_pixels[::8, ::8], 1)
            x, y = cv2.minMaxLoc(cv2.distanceTransform(coarse, cv2.DIST_L1, 3))[3]
            box = left + 8 * x - 8, top + 8 * y - 8 + len(label) // 2, 0, 0
            stuff_labels.append(Label([label], box, 0))
    draw_labels(image, labels + stuff_labels, owners)


def _crop_scaled_mask(mask: Mask, width: int, height: int) -> tuple[np.ndarray, int, int]:
    """Scale `mask` to a `width` × `height` image. Return its crop (uint8 [h, w]), left and top."""
    pixels, x, y = crop_mask(mask)
    h, w = pixels.shape
    left, right = x * width // mask.width, -(-(x + w) * width // mask.width)
    top, bottom = y * height // mask.height, -(-(y + h) * height // mask.height)
    # The pixels are in column-major order, and OpenCV transposes much faster than NumPy.
    size = bottom - top, right - left
    columns = cv2.resize(pixels.T.view(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    return cv2.transpose(columns), left, top
