"""PASCAL VOC segmentation, which CVAT calls "Segmentation mask": a class map and an instance map
for each image. Instance numbers restart in each image, so they are not track ids."""

import re
from pathlib import Path

import numpy as np

from carq_cli.annotations import Category, Track, Video
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.formats import png
from carq_cli.labels import filenames, image_labels
from carq_cli.labels.image_labels import UNTRACKED, ImageLabels
from carq_cli.mask import split_label_map
from carq_cli.media.images import open_image
from carq_cli.storage.files import wrap_read_errors

CLASS_DIRECTORY, INSTANCE_DIRECTORY = "SegmentationClass", "SegmentationObject"
_VOID_INDEX = 255
_LABEL_ROW = re.compile(r"(.+?):(?:(\d{1,3}), *(\d{1,3}), *(\d{1,3}))?:[^:]*:[^:]*")


def is_dataset(directory: Path) -> bool:
    """Return whether `directory` has VOC's directory of class maps."""
    return (directory / CLASS_DIRECTORY).is_dir()


def read_voc(directory: Path, on_warning: WarningCallback) -> list[Video]:
    """Return a still for each labelled image of the dataset in `directory`."""
    class_names, class_indices = _read_label_map(directory / "labelmap.txt")
    categories = {
        index: Category(index + 1, name)
        for index, name in enumerate(class_names)
        if name.strip("_").lower() != "background"
    }
    background = {_VOID_INDEX, *(set(range(len(class_names) or 1)) - categories.keys())}
    images = []
    for position, path in enumerate(sorted((directory / CLASS_DIRECTORY).rglob("[!.]*.png"))):
        name = path.relative_to(directory / CLASS_DIRECTORY).as_posix()
        image = ImageLabels(position, png.read_size(path), name)
        classes = _read_class_indices(path, class_indices)
        instances = np.zeros_like(classes)
        if (instance_path := directory / INSTANCE_DIRECTORY / name).exists():
            instances += png.read_values(instance_path, image.size, as_color=False)[0]
        # One label for each pair of class and instance.
        labels = np.where(np.isin(classes, [*background]), 0, (classes + 1) << 24 | instances)
        for label, mask in split_label_map(labels).items():
            index = (label >> 24) - 1
            category = categories.setdefault(index, Category(index + 1, f"class {index}"))
            image.add_label(Track(UNTRACKED, category.id), mask)
        images.append(image)
    with wrap_read_errors(directory):
        # CVAT writes a blank map for every frame of a task, labelled or not.
        images = image_labels.select_labelled_images(images, on_warning)
        return image_labels.build_stills(
            images, [categories[index] for index in sorted(categories)]
        )


def _read_label_map(path: Path) -> tuple[list[str], dict[int, int]]:
    """Return the class names in `path` and each color's index, by default from VOC's palette."""
    rows = [row for row in filenames.read_nonblank_lines(path) if not row.startswith("#")]
    if not rows:
        return [], {png.get_palette_color(index): index for index in range(256)}
    class_names: list[str] = []
    indices: dict[int, int] = {}
    for index, row in enumerate(rows):
        if not (match := _LABEL_ROW.fullmatch(row)):
            raise CarqError(f"{path}: expected `name:R,G,B:parts:actions`, not {row!r}")
        color = png.get_palette_color(index)
        if match[2]:
            color = int(match[2]) + (int(match[3]) << 8) + (int(match[4]) << 16)
        if color in indices:
            raise CarqError(
                f"{path}: {class_names[indices[color]]} and {match[1]} have the same color; "
                "give each label its own color, and export again"
            )
        class_names.append(match[1])
        indices[color] = index
    return class_names, {0: _VOID_INDEX, png.get_palette_color(_VOID_INDEX): _VOID_INDEX} | indices


def _read_class_indices(path: Path, class_indices: dict[int, int]) -> np.ndarray:
    """Return each pixel's class index [H, W]. A greyscale file holds the indices themselves."""
    with open_image(path) as image:
        size, has_colors = image.size, image.mode in ("P", "RGB", "RGBA")
    values, _ = png.read_values(path, size, has_colors)
    if not has_colors:
        return values.astype(np.int64)
    colors = np.unique(values)
    if unknown := sorted({*colors.tolist()} - class_indices.keys()):
        channels = ",".join(map(str, unknown[0].to_bytes(3, "little")))
        raise CarqError(f"{path}: labelmap.txt has no class with the color {channels}")
    indices = np.array([class_indices[color] for color in colors.tolist()], np.int64)
    return indices[np.searchsorted(colors, values)]
