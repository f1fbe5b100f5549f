"""Model-label images for the mask head: DETR detects the objects and SAM 2.1 segments them.

python weights/label_things.py MODEL IMAGE_DIRECTORY OUT.jsonl

The script appends to OUT.jsonl, so it resumes when run again.
"""

import json
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from carq_cli.annotations import Box
from carq_cli.checkpoints.load import load_network
from carq_cli.media.images import read_image
from carq_cli.media.source import DecodedFrame
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.ops.boxes import find_duplicate_boxes
from carq_cli.prompts import Prompt
from carq_cli.segmenters.memory import Follower

IMAGE_COUNT = 600
MIN_SCORE, MIN_PREDICTED_IOU, MAX_OBJECT_COUNT = 0.9, 0.75, 8


@torch.inference_mode()
def main(model_path: Path, image_directory: Path, output_path: Path) -> None:
    """Label the JPEGs in `image_directory` with the detector at `model_path` into `output_path`."""
    network = prepare_for_inference(load_network(str(model_path)), torch.device("cpu"), "auto")
    follower = Follower("cpu")
    output_path.touch()
    labelled_names = {
        json.loads(line)["file_name"] for line in output_path.read_text().splitlines()
    }
    for path in tqdm(
        [
            p
            for p in sorted(image_directory.glob("*.jpg"))[:IMAGE_COUNT]
            if p.name not in labelled_names
        ]
    ):
        pixels = read_image(path)
        height, width = pixels.shape[:2]
        size = network.compute_input_size(height, width, min(height, width))
        features = network.encode_images(to_input_tensor(pixels, size)[None])
        queries = network.decode_frame(features, network.create_initial_state(features))[0]
        scores, labels = network.classifier(queries)[0].softmax(-1)[:, :-1].max(-1)
        boxes = network.predict_boxes(features, queries)[0]
        scores[find_duplicate_boxes(boxes, scores, 0.7)] = 0
        kept = [i for i in scores.topk(MAX_OBJECT_COUNT).indices.tolist() if scores[i] > MIN_SCORE]
        objects = []
        for i in kept:
            box = Box(*(boxes[i].clamp(0, 1).numpy() * [width, height, width, height]).tolist())
            mask, predicted_iou = follower.draw(DecodedFrame(0, pixels), Prompt(1, 0, box=box))
            if mask and predicted_iou > MIN_PREDICTED_IOU:
                category = network.classes[labels[i]]
                objects.append({"category_id": category.id, "segmentation": mask.rle})
        entry = {"file_name": path.name, "height": height, "width": width, "objects": objects}
        with output_path.open("a") as file:
            print(json.dumps(entry), file=file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
