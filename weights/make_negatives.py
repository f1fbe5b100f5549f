"""Write the box descriptors that fine-tuning uses as negatives for its linear probe.

python weights/make_negatives.py MODEL IMAGE_DIRECTORY OUT.safetensors
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

from carq_cli.checkpoints.load import load_network
from carq_cli.checkpoints.store import write_tensors
from carq_cli.media.images import read_image
from carq_cli.model.detr.linear_probe import compute_box_descriptors
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.model.runtime.engine import prepare_for_inference
from carq_cli.ops.boxes import find_duplicate_boxes

# Per image: the most confident detections, and some other boxes at random.
MAX_OBJECT_COUNT, OTHER_BOX_COUNT = 6, 2


def select_boxes(boxes: Tensor, objectness: Tensor) -> Tensor:
    """Return the indices of the `boxes` [N, 4] to store, given their `objectness` [N]."""
    distinct = ~find_duplicate_boxes(boxes, objectness, 0.6)
    order = (objectness * distinct).argsort(descending=True)[: int(distinct.sum())]
    confident_count = min(MAX_OBJECT_COUNT, int((objectness[order] > 0.7).sum()))
    return torch.cat(
        [
            order[:confident_count],
            order[confident_count:][torch.randperm(len(order) - confident_count)[:OTHER_BOX_COUNT]],
        ]
    )


def write_descriptors(descriptors: Tensor, output_path: Path) -> None:
    """Write `descriptors` [N, D] to `output_path`, quantized to 8 bits per channel."""
    mean = descriptors.mean(0)
    step = (descriptors - mean).abs().amax(0) / 127
    quantized = ((descriptors - mean) / step).round().char()
    write_tensors(output_path, {"descriptions": quantized, "mean": mean, "step": step})


@torch.no_grad()
def main(model_path: Path, image_directory: Path, output_path: Path) -> None:
    """Describe what `model_path` detects in the JPEGs of `image_directory`, into `output_path`."""
    torch.manual_seed(0)
    network = prepare_for_inference(load_network(str(model_path)), torch.device("cpu"), "auto")
    rows = []
    for pixels in map(read_image, sorted(image_directory.glob("*.jpg"))):
        features = network.encode_images(
            to_input_tensor(pixels, network.compute_input_size(*pixels.shape[:2]))[None]
        )
        queries = network.decode_frame(features, network.create_initial_state(features))[0]
        boxes = network.predict_boxes(features, queries)
        chosen = select_boxes(boxes[0], network.predict_objectness(features, queries)[0])
        rows.append(compute_box_descriptors(features.pixels, boxes[:, chosen])[0])
    write_descriptors(torch.cat(rows), output_path)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
