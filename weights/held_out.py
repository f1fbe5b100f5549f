"""Selecting the images that are excluded from training, to score the stuff head on."""

import random
from pathlib import Path


def select_held_out_ids(coco_directory: Path) -> set[int]:
    """Return the ids of 50 fixed random images with stuff labels in `coco_directory`."""
    ids = sorted(int(path.stem) for path in coco_directory.glob("stuff/labels/*.png"))
    return set(random.Random(0).sample(ids, 50))
