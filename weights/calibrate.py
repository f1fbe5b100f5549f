"""Write the initial checkpoint: DETR, its trunk's principal components and its int8 ranges.

python weights/calibrate.py IMAGE_DIRECTORY OUT.safetensors
"""

import sys
from pathlib import Path

import cv2
import torch

from carq_cli.checkpoints.detr import build_base_config, load_base_tensors
from carq_cli.checkpoints.store import save_checkpoint
from carq_cli.model.detr.network import Detr
from carq_cli.model.runtime.int8 import calibrate_trunk

IMAGE_COUNT = 32


@torch.no_grad()
def main(image_directory: Path, output_path: Path) -> None:
    """Calibrate on the JPEGs in `image_directory`, and save the checkpoint to `output_path`."""
    torch.manual_seed(0)
    network = Detr(build_base_config()).eval()
    network.load_state_dict(load_base_tensors(), strict=False)
    paths = sorted(image_directory.glob("*.jpg"))
    images = []
    for path in paths[:: len(paths) // IMAGE_COUNT][:IMAGE_COUNT]:
        pixels = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        images.append(network.normalize_images(torch.from_numpy(pixels).permute(2, 0, 1))[None])

    samples = [[], [], []]
    for image in images:
        for sample, x in zip(samples, network.trunk.resnet(image), strict=False):
            rows = x[0].flatten(1).T
            sample.append(rows[torch.randperm(len(rows))[:1000]])
    for conv, sample in zip(network.trunk.components, samples, strict=True):
        rows = torch.cat(sample)
        variances, axes = (x[..., -conv.out_channels :] for x in torch.linalg.eigh(rows.T.cov()))
        # Whitening lets the components share one int8 range, and conditions the layers above.
        weight = (axes / variances.sqrt()).T.flip(0)
        conv.weight.copy_(weight[..., None, None])
        conv.bias.copy_(-weight @ rows.mean(0))

    calibrate_trunk(network.trunk, images[::2])
    save_checkpoint(network, output_path)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
