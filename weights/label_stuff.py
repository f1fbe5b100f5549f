"""Write two COCO panoptic files: one to train the stuff head on, and one to score it with.

The training file has COCO-Stuff's labels, in merged classes. The other images are model-labelled by
a linear probe on DINOv2 features, which is fitted to those labels.

python weights/label_stuff.py COCO OUT_DIRECTORY
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from held_out import select_held_out_ids
from torch.nn import functional as F
from tqdm import tqdm
from transformers import Dinov2Model

from carq_cli.media.images import read_image

# Ids are those of the nearest COCO panoptic class.
MERGED_CLASSES = {
    (149, "road"): ["road"],
    (178, "water"): ["sea", "river", "water-other"],
    (184, "tree"): ["tree", "bush", "branch", "leaves"],
    (187, "sky"): ["sky-other", "clouds", "fog"],
    (190, "floor"): ["floor-", "carpet", "rug", "mat"],
    (191, "pavement"): ["pavement", "platform"],
    (193, "grass"): ["grass", "moss"],
    (197, "building"): ["building-other", "house", "skyscraper", "roof"],
    (199, "wall"): ["wall-"],
}
# These may be grass, floor or pavement, so they are void.
AMBIGUOUS_CLASSES = ["playingfield", "ground-other"]
# Often part of a merged class, or similar to one. Scored as negatives, but void in training.
LOOKALIKE_CLASSES = [
    "plant-other",
    "window-other",
    "window-blind",
    "structural-other",
    "dirt",
    "hill",
    "gravel",
    "straw",
]
OTHER_LABEL, VOID_LABEL = len(MERGED_CLASSES) + 1, 0
# Most pixels of no stuff class lie on things, whose masks cover the stuff head's errors.
OTHER_WEIGHT = 0.1
MIN_PROBABILITY = 0.4
PATCH_COUNT = 400


def read_merged_labels(coco_directory: Path, ignored: list[str]) -> dict[int, np.ndarray]:
    """Return label maps [H, W] by image id, from COCO-Stuff's labels in `coco_directory`.

    A value is a merged class from 1, `OTHER_LABEL`, or `VOID_LABEL` for the `ignored` classes.
    """
    table = np.full(256, VOID_LABEL, np.uint8)
    for id, name in json.loads((coco_directory / "stuff/classes.json").read_text()).items():
        if int(id) and name not in ignored:
            table[int(id)] = OTHER_LABEL
        for label, members in enumerate(MERGED_CLASSES.values(), 1):
            if any(name == m or (m.endswith("-") and name.startswith(m)) for m in members):
                table[int(id)] = label
    paths = sorted(coco_directory.glob("stuff/labels/*.png"))
    return {int(p.stem): table[cv2.imread(str(p), cv2.IMREAD_GRAYSCALE)] for p in paths}


@torch.no_grad()
def compute_patch_features(dino: Dinov2Model, pixels: np.ndarray) -> torch.Tensor:
    """Return features [h, w, D] of RGB `pixels`: each patch token, its local mean, the class
    token."""
    scale = (PATCH_COUNT / pixels[..., 0].size) ** 0.5
    rows, columns = (round(side * scale) for side in pixels.shape[:2])
    image = cv2.resize(pixels, (14 * columns, 14 * rows), interpolation=cv2.INTER_AREA)
    image = (image / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    tokens = dino(torch.from_numpy(image).float().permute(2, 0, 1)[None]).last_hidden_state[0]
    grid = tokens[1:].view(rows, columns, -1)
    neighborhood = F.avg_pool2d(grid.permute(2, 0, 1), 5, 1, 2, count_include_pad=False).permute(
        1, 2, 0
    )
    # An image has one class token, which the probe would memorize at full weight.
    return torch.cat([grid, 0.7 * neighborhood, 0.2 * tokens[0].expand_as(grid)], -1)


def fit_probe(tokens: list[torch.Tensor], labels: list[np.ndarray]) -> torch.nn.Linear:
    """Fit a linear classifier from patch features `tokens` to the label maps `labels`."""
    resized_labels = [
        cv2.resize(label, x.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        for x, label in zip(tokens, labels, strict=True)
    ]
    x = torch.cat([grid.flatten(0, 1) for grid in tokens])
    y = torch.cat([torch.from_numpy(label).flatten().long() - 1 for label in resized_labels])
    probe = torch.nn.Linear(x.shape[1], OTHER_LABEL)
    weight = torch.tensor([1] * len(MERGED_CLASSES) + [OTHER_WEIGHT])
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(probe(x), y, weight, ignore_index=-1)
        loss = loss + 0.1 * probe.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return probe.requires_grad_(False)


def write_panoptic(path: Path, labels: dict[str, np.ndarray]) -> None:
    """Write the label maps in `labels`, keyed by image file name, as COCO panoptic at `path`.

    `OTHER_LABEL` is written as a thing, which trains the stuff head to leave such pixels void.
    """
    categories = [{"id": id, "name": name, "isthing": 0} for id, name in MERGED_CLASSES]
    categories.append({"id": 255, "name": "other", "isthing": 1})
    path.with_suffix("").mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for name, label in labels.items():
        id, png = int(Path(name).stem), f"{Path(name).stem}.png"
        cv2.imwrite(str(path.with_suffix("") / png), np.dstack([0 * label, 0 * label, label]))
        segments = [
            {"id": int(n), "category_id": categories[n - 1]["id"]} for n in np.unique(label) if n
        ]
        images.append({"id": id, "file_name": name, "height": len(label), "width": label.shape[1]})
        annotations.append({"image_id": id, "file_name": png, "segments_info": segments})
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content))


def main(coco_directory: Path, output_directory: Path) -> None:
    """Write `train.json` and `held_out.json` for `coco_directory` into `output_directory`."""
    torch.manual_seed(0)
    held_out_ids = select_held_out_ids(coco_directory)
    test_labels, training_labels = (
        read_merged_labels(coco_directory, x)
        for x in (AMBIGUOUS_CLASSES, AMBIGUOUS_CLASSES + LOOKALIKE_CLASSES)
    )
    test = {f"images/{id:012}.jpg": test_labels[id] for id in sorted(held_out_ids)}
    train = {
        f"images/{id:012}.jpg": label
        for id, label in training_labels.items()
        if id not in held_out_ids
    }
    write_panoptic(output_directory / "held_out.json", test)

    dino = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    tokens = [
        compute_patch_features(dino, read_image(coco_directory / name)) for name in tqdm(train)
    ]
    probe = fit_probe(tokens, list(train.values()))
    names = (
        path.relative_to(coco_directory).as_posix()
        for path in sorted(coco_directory.glob("*/*.jpg"))
    )
    for name in tqdm([n for n in names if n not in train and n not in test]):
        pixels = read_image(coco_directory / name)
        logits = probe(compute_patch_features(dino, pixels)).permute(2, 0, 1)[None]
        logits = F.interpolate(logits, pixels.shape[:2], mode="bilinear")[0]
        probability, label = logits.softmax(0).max(0)
        train[name] = ((label + 1) * (probability > MIN_PROBABILITY)).byte().numpy()
    write_panoptic(output_directory / "train.json", train)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
