"""Merge COCO's masks and the model-labelled masks into one file to train the mask head on.

python weights/gather_things.py COCO MODEL_LABELS.jsonl OUT.json
"""

import json
import sys
from pathlib import Path

from held_out import select_held_out_ids


def main(coco_directory: Path, model_labels_path: Path, output_path: Path) -> None:
    """Merge the labels in `coco_directory` and at `model_labels_path` into `output_path`."""
    images, annotations, held_out_ids = [], [], select_held_out_ids(coco_directory)
    for path in sorted(coco_directory.glob("annotations/instances_*.json")):
        content = json.loads(path.read_text())
        usable = [image for image in content["images"] if image["id"] not in held_out_ids]
        images += [image | {"file_name": f"images/{image['file_name']}"} for image in usable]
        annotations += [a for a in content["annotations"] if a["image_id"] not in held_out_ids]
    for line in model_labels_path.read_text().splitlines():
        image = json.loads(line)
        id = int(Path(image["file_name"]).stem)
        annotations += [entry | {"image_id": id} for entry in image.pop("objects")]
        images.append(image | {"id": id, "file_name": f"unlabelled/{image['file_name']}"})
    annotations = [entry | {"id": number} for number, entry in enumerate(annotations, 1)]
    output_path.write_text(
        json.dumps(
            {"images": images, "annotations": annotations, "categories": content["categories"]}
        )
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
