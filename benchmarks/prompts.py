"""Accuracy of mask propagation from prompts, beside the published SAM 2.1 tiny.

    python benchmarks/prompts.py DATA [SET...] [--device D] [--budget cpu|gpu] [--no-peer]
        [--sequences NAME,...]

The sets are davis, reversed, strided, zoomed, flies and shapes. DATA holds davis/, footage/ and
flies/. The peer needs hours on a CPU. Without it, the footage has no labels and is left out.
--sequences selects from DAVIS, and also leaves the footage out.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import labelled_clips as clips
import numpy as np
from accuracy import DAVIS_SEQUENCES
from labelled_clips import LabelledClip
from sam_peer import PublishedModel

from carq_cli.mask import Mask, intersect_masks
from carq_cli.media.source import DecodedFrame
from carq_cli.metrics import jf, tracking
from carq_cli.prompts import Prompt
from carq_cli.propagation.budget import CPU_BUDGET, GPU_BUDGET
from carq_cli.segmenters.memory import Follower

TRANSFORMS = {
    "reversed": clips.reverse_clip,
    "strided": clips.stride_clip,
    "zoomed": clips.zoom_clip,
}
SETS = "davis", *TRANSFORMS, "flies", "shapes"
BUDGETS = {"cpu": CPU_BUDGET, "gpu": GPU_BUDGET}
MIN_RECALL, MAX_FAILED_FRACTION = 0.5, 0.25
"""An object has collapsed, or is absorbed, if its mask has under the first fraction of its
reference pixels in over the second fraction of its frames."""


def track_objects(
    follower: Follower, images: Sequence[np.ndarray], prompts: Sequence[Prompt]
) -> list[dict[int, Mask]]:
    """Return each image's masks by id."""
    decoded_frames = (DecodedFrame(index, image) for index, image in enumerate(images))
    return [dict(frame.masks) for frame in follower.follow(decoded_frames, prompts)]


def score_objects(clip: LabelledClip, masks: Sequence[dict[int, Mask]]) -> np.ndarray:
    """Return the J&F of each prompted object, in percent."""
    return 100 * jf.score_video_by_id(clip.to_video(clip.masks), clip.to_video(masks)).mean(1)


def find_collapsed_objects(clip: LabelledClip, masks: Sequence[dict[int, Mask]]) -> list[str]:
    """Return the names of the objects that collapsed to a part or were absorbed."""

    def compute_recall(expected: Mask, actual: Mask | None) -> float:
        shared = actual and intersect_masks(expected, actual)
        return shared.area / expected.area if shared else 0

    names = []
    for id in clip.masks[0]:
        pairs = zip(clip.masks, masks, strict=True)
        recalls = [compute_recall(true[id], found.get(id)) for true, found in pairs if id in true]
        if np.mean(np.less(recalls, MIN_RECALL)) > MAX_FAILED_FRACTION:
            names.append(f"{clip.name} {id}")
    return names


def load_davis_clips(root: Path, names: str | None = None) -> Iterator[LabelledClip]:
    """Yield the sequences of DAVIS with the comma-separated `names`, or the evaluation ones."""
    return (clips.load_davis_clip(root, name) for name in (names or DAVIS_SEQUENCES).split(","))


def label_footage(root: Path, peer: PublishedModel) -> Iterator[LabelledClip]:
    """Yield the clips of `FOOTAGE_BOXES`, with the masks that `peer` propagates from the boxes."""
    for name, boxes in clips.FOOTAGE_BOXES.items():
        images = clips.read_images(root / "footage" / f"{name}.mp4", clips.FOOTAGE_FRAME_COUNT)
        yield LabelledClip(name, images, peer.track_objects(images, clips.get_box_prompts(boxes)))


def report_mask_scores(
    name: str, labelled: Iterator[LabelledClip], follower: Follower, peer: PublishedModel | None
) -> None:
    """Print J&F from first-frame masks, and the objects that collapse."""
    scores, collapsed = {"carq": [], "peer": []}, {"carq": [], "peer": []}
    for clip in labelled:
        outputs = {"carq": track_objects(follower, clip.images, clip.get_mask_prompts())}
        if peer:
            outputs["peer"] = peer.track_objects(clip.images, clip.get_mask_prompts())
        for model, masks in outputs.items():
            object_scores = score_objects(clip, masks)
            print(f"  {clip.name}, {model}: {object_scores.round(1)}", flush=True)
            scores[model] += object_scores.tolist()
            collapsed[model] += find_collapsed_objects(clip, masks)
    for model in filter(scores.get, scores):
        print(f"{name}, {model}: J&F {np.mean(scores[model]):.1f} of {len(scores[model])} objects")
        print(f"  collapsed or absorbed: {', '.join(collapsed[model]) or 'none'}", flush=True)
    if peer:
        deficit = np.subtract(scores["peer"], scores["carq"]).max()
        print(f"  largest deficit of one object: {deficit:.1f}", flush=True)


def report_fly_scores(root: Path, follower: Follower) -> None:
    """Print the percentage of thorax points that lie on their own track's mask."""
    for name, boxes in clips.FLY_BOXES.items():
        images = clips.read_images(root / "flies" / f"{name}.mp4")
        points = clips.load_thorax_points(root / "flies" / f"{name}.csv")
        clicks = [Prompt(id, 0, points=(point,)) for id, point in points[0].items()]
        for label, prompts in ("boxes", clips.get_box_prompts(boxes)), ("clicks", clicks):
            frames = zip(track_objects(follower, images, prompts), points, strict=True)
            hits = [
                id in masks and masks[id].to_array()[int(y), int(x)]
                for masks, frame_points in frames
                for id, (x, y, _) in frame_points.items()
            ]
            print(f"{name}, {label}: {100 * np.mean(hits):.1f}% of points", flush=True)


def report_shape_scores(follower: Follower, seeds: range) -> None:
    """Print IDF1 over generated clips of 20 identical shapes."""
    counts = []
    for clip in map(clips.generate_shapes_clip, seeds):
        masks = track_objects(follower, clip.images, clip.get_mask_prompts())
        counts += tracking.score_masks(clip.to_video(clip.masks), clip.to_video(masks)).values()
    print(f"shapes: IDF1 {tracking.aggregate_scores(counts)['IDF1']:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("sets", nargs="*", default=SETS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--budget", choices=BUDGETS, help="The device's by default.")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--sequences")
    arguments = parser.parse_args()
    root, sets, names = arguments.root, arguments.sets, arguments.sequences
    follower = Follower(arguments.device, budget=BUDGETS.get(arguments.budget))
    has_peer = not arguments.no_peer and {"davis", *TRANSFORMS} & set(sets)
    peer = PublishedModel(arguments.device) if has_peer else None
    if "davis" in sets:
        report_mask_scores("davis", load_davis_clips(root, names), follower, peer)
    transforms = {name: TRANSFORMS[name] for name in sets if name in TRANSFORMS}
    footage = list(label_footage(root, peer)) if peer and transforms and not names else []
    for name, transform in transforms.items():
        transformed = map(transform, chain(load_davis_clips(root, names), footage))
        report_mask_scores(name, transformed, follower, peer)
    if "flies" in sets:
        report_fly_scores(root, follower)
    if "shapes" in sets:
        report_shape_scores(follower, range(100, 104))


if __name__ == "__main__":
    main()
