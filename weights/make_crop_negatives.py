"""Write the crop descriptors that fine-tuning uses as negatives for its crop classifier.

python weights/make_crop_negatives.py COCO OUT.safetensors
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

import torch
from make_negatives import write_descriptors

from carq_cli.checkpoints.dinov2 import load_dinov2
from carq_cli.media.images import read_image
from carq_cli.model.detr.crop_classifier import compute_crop_descriptors, extract_crops

MAX_OBJECTS_PER_CLASS = 20
MIN_AREA_PIXELS = 32**2


def select_boxes(coco_directory: Path) -> dict[str, list[list[float]]]:
    """Return COCO boxes (left, top, width, height) by image name: a seeded sample of each class."""
    objects_by_class, boxes_by_image = defaultdict(list), defaultdict(list)
    for path in sorted(coco_directory.glob("annotations/instances_*.json")):
        content = json.loads(path.read_text())
        names = {image["id"]: image["file_name"] for image in content["images"]}
        for entry in content["annotations"]:
            if not entry["iscrowd"] and entry["area"] > MIN_AREA_PIXELS:
                name = names[entry["image_id"]]
                objects_by_class[entry["category_id"]].append((name, entry["bbox"]))
    rng = random.Random(0)
    for objects in objects_by_class.values():
        for name, box in rng.sample(objects, min(len(objects), MAX_OBJECTS_PER_CLASS)):
            boxes_by_image[name].append(box)
    return boxes_by_image


def main(coco_directory: Path, output_path: Path) -> None:
    """Describe labelled objects of the images in `coco_directory`, into `output_path`."""
    dinov2, rows = load_dinov2(torch.device("cpu")), []
    for name, coco_boxes in select_boxes(coco_directory).items():
        pixels = torch.tensor(read_image(coco_directory / "images" / name))
        image = ((pixels - dinov2.pixel_mean) / dinov2.pixel_std).permute(2, 0, 1)
        corners, sizes = torch.tensor(coco_boxes).chunk(2, 1)
        boxes = torch.cat([corners, corners + sizes], 1) / torch.tensor(pixels.shape[1::-1] * 2)
        rows.append(compute_crop_descriptors(dinov2, extract_crops(image, boxes)))
    write_descriptors(torch.cat(rows), output_path)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
