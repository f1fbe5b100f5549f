"""Accuracy and time of a search from one example box.

    python benchmarks/examples.py DATA [SET...] [--device D] [--stride N] [--episodes N]
        [--unnamed | --default-mode]

The sets are flies, camel, negatives, tud, kitti, coco and time. DATA holds flies/, davis/, mot15/,
kitti-mots/ and coco/. `--stride` annotates and scores every Nth frame. `--unnamed` gives the
classes of tud, kitti and coco a name that the default model does not know. `--default-mode` scores
tud and kitti without an example.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import labelled_clips as clips
import numpy as np
from accuracy import DAVIS_SEQUENCES, round_scores
from labelled_clips import annotate_source
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from carq_cli import datasets, evaluation
from carq_cli.annotations import Box, Category
from carq_cli.mask import Mask, compute_mask_iou
from carq_cli.media.frames import open_annotated_source, open_source
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.prompts import Prompt
from carq_cli.propagation.detections import create_objects
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.segmenters.examples.collection import Example, ExampleSet, collect_examples
from carq_cli.segmenters.examples.detector import ExampleDetector
from carq_cli.segmenters.examples.features import FeatureEncoder
from carq_cli.segmenters.examples.known_classes import KnownClassDetector
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

SETS = "flies", "camel", "negatives", "tud", "kitti", "coco", "time"
CAMEL_EXAMPLE, SECOND_CAMEL_POINT = "camel@0:250,80,700,430", (80, 205, 215)
"""Model-labelled. DAVIS has no mask for the second camel, so a frame, x and y on it are given."""
TRACKING_EXAMPLES = {
    "tud": ("mot15", "TUD-Stadtmitte", "person", "0:180,95,245,325"),
    "kitti": ("kitti-mots", "0014", "car", "70:841,190,1017,296"),
}
UNKNOWN_NAME = "object"
MIN_COCO_EXAMPLE_AREA = 32**2


def format_fly_specs(name: str) -> list[str]:
    """Return a SPEC for each fly in the first frame of the clip `name`."""
    return [f"fly@0:{','.join(map(str, box))}" for box in clips.FLY_BOXES[name]]


@dataclass(frozen=True)
class Benchmark:
    root: Path
    device: str
    stride: int
    is_unnamed: bool
    is_default_mode: bool

    def create_annotator(self, spec: str, example_source: FrameSource) -> Annotator:
        """Return an annotator for the example `spec`, which is read in `example_source`."""
        settings = Settings(example=(spec,), stride=self.stride)
        example_set = collect_examples(settings).read_frames(example_source)
        return Annotator(settings, self.device, example_set=example_set)

    def open_flies(self, name: str) -> FrameSource:
        return open_source(self.root / "flies" / f"{name}.mp4")

    def open_davis(self, name: str) -> FrameSource:
        return open_source(self.root / "davis/JPEGImages/480p" / name)

    def report_flies(self) -> None:
        """Print the track count, and the thorax points that lie on their own track."""
        for example_name in clips.FLY_BOXES:
            spec = format_fly_specs(example_name)[0]
            annotator = self.create_annotator(spec, self.open_flies(example_name))
            for name, boxes in clips.FLY_BOXES.items():
                video = annotate_source(annotator, self.open_flies(name))
                points = clips.load_thorax_points(self.root / "flies" / f"{name}.csv")
                score = clips.score_thorax_points(video, points)
                print(
                    f"{name}, example from {example_name}: {len(video.tracks)} tracks for "
                    f"{len(boxes)} flies, {score:.1f}% of points"
                )

    def report_camel(self) -> None:
        """Print each track's frames, its IoU with the first camel, and if it is on the second."""
        source = self.open_davis("camel")
        video = annotate_source(self.create_annotator(CAMEL_EXAMPLE, source), source)
        truth = clips.load_davis_clip(self.root, "camel").masks
        index, x, y = SECOND_CAMEL_POINT
        nearest = min(video.frames, key=lambda frame: abs(frame.index - index))
        print(f"camel: {len(video.tracks)} tracks")
        for id, track in video.tracks.items():
            masks = {frame.index: frame.masks[id] for frame in video.frames if id in frame.masks}
            iou = np.mean([compute_mask_iou([m], [truth[i][1]]) for i, m in masks.items()])
            is_second = id in nearest.masks and nearest.masks[id].to_array()[y, x]
            print(
                f"  frames {min(masks)}-{max(masks)}, score {track.score:.2f}, "
                f"IoU with the first camel {iou:.2f}, on the second camel: {is_second}"
            )

    def report_negatives(self) -> None:
        """Print the tracks that the camel example gives in the other sequences of DAVIS."""
        annotator = self.create_annotator(CAMEL_EXAMPLE, self.open_davis("camel"))
        for name in sorted(set(DAVIS_SEQUENCES.split(",")) - {"camel"}):
            video = annotate_source(annotator, self.open_davis(name))
            print(f"{name}: track scores {[round(t.score, 2) for t in video.tracks.values()]}")

    def report_tracking(self, name: str) -> None:
        """Print HOTA from the example `TRACKING_EXAMPLES[name]`, or that of the default mode."""
        dataset_name, sequence, class_name, box = TRACKING_EXAMPLES[name]
        dataset = datasets.load(dataset_name, self.root / dataset_name, sequences=[sequence])
        [truth] = dataset.videos
        dataset = replace(
            dataset, videos=[replace(truth, frames=list(truth.frames)[:: self.stride])]
        )
        source = open_annotated_source(truth)
        if self.is_default_mode:
            settings = Settings("mots", classes=(class_name,), stride=self.stride)
            annotator = Annotator(settings, self.device)
        else:
            spec = f"{UNKNOWN_NAME if self.is_unnamed else class_name}@{box}"
            annotator = self.create_annotator(spec, source)
        video = annotate_source(annotator, source)
        categories = [replace(each, name=class_name) for each in video.categories]
        report = evaluation.score(dataset, [replace(video, categories=categories)])
        scores = report.per_class.get(class_name, report.scores)
        print(f"{sequence}: {len(video.tracks)} tracks, {round_scores(scores)}")

    def report_coco(self, episode_count: int) -> None:
        """Print one-shot mIoU and mask AP, over `episode_count` pairs of images.

        The classes take turns, in a seeded order. As in COCO-20i, the query image has the class,
        and a class's IoU pools its episodes' pixels. The images are from val2017, on which DETR was
        not trained. As in a run, the threshold is the default, and SAM redraws each detection.
        """
        coco = COCO(self.root / "coco/annotations/instances_val2017.json")
        engine = PropagationEngine(self.device)
        encoder = FeatureEncoder(engine.device, "auto", None)
        known_detector = KnownClassDetector(engine.device, "auto", None)
        random, targets, results = np.random.default_rng(0), [], []
        pixel_counts = defaultdict(lambda: np.zeros(2))

        def read_image(image_id: int) -> np.ndarray:
            return clips.read_images(self.root / "coco/images" / coco.imgs[image_id]["file_name"])[
                0
            ]

        for category_id in islice(
            cycle(random.permutation(sorted(coco.cats)).tolist()), episode_count
        ):
            objects = coco.loadAnns(coco.getAnnIds(catIds=[category_id]))
            usable = [x for x in objects if not x["iscrowd"]]
            large = [x for x in usable if x["area"] >= MIN_COCO_EXAMPLE_AREA]
            if len(image_ids := {x["image_id"] for x in usable}) < 2:
                continue
            example = random.choice(large or usable)
            image_id = int(random.choice(sorted(image_ids - {example["image_id"]})))
            name = UNKNOWN_NAME if self.is_unnamed else coco.cats[category_id]["name"]
            prompt = Prompt(1, 0, box=Box.from_xywh(*example["bbox"]))
            example_set = ExampleSet(
                [Category(1, name)], [Example(1, prompt, "", read_image(example["image_id"]))]
            )
            detector = ExampleDetector(example_set, engine, encoder, known_detector)
            detections = detect_and_draw(detector, engine, DecodedFrame(0, read_image(image_id)))
            expected = [x for x in objects if x["image_id"] == image_id]
            targets += [(image_id, category_id)]
            results += [
                {"image_id": image_id, "category_id": category_id}
                | {"score": score, "segmentation": mask.rle}
                for mask, score in detections
            ]
            true_pixels = coco_mask.decode(coco_mask.merge(list(map(coco.annToRLE, expected)))) > 0
            pixels = np.any([np.zeros_like(true_pixels), *(m.to_array() for m, _ in detections)], 0)
            pixel_counts[category_id] += (pixels & true_pixels).sum(), (pixels | true_pixels).sum()
        iou = np.mean([intersection / union for intersection, union in pixel_counts.values()])
        print(f"coco: {len(targets)} episodes of {len(pixel_counts)} classes, mIoU {100 * iou:.1f}")
        report_coco_ap(coco, targets, results)

    def report_time(self) -> None:
        """Print the time of a search, relative to that of prompting the same objects."""
        clock = time.process_time if self.device == "cpu" else time.perf_counter
        for name in clips.FLY_BOXES:
            specs, seconds = tuple(format_fly_specs(name)), []
            for settings in Settings(example=specs[:1]), Settings(objects=specs):
                start = clock()
                annotator = Annotator(replace(settings, stride=self.stride), self.device)
                annotate_source(annotator, self.open_flies(name))
                seconds.append(clock() - start)
            print(
                f"{name}: {seconds[0]:.1f} s from an example, {seconds[1]:.1f} s from prompts, "
                f"ratio {seconds[0] / seconds[1]:.2f}"
            )


def detect_and_draw(
    detector: ExampleDetector, engine: PropagationEngine, decoded_frame: DecodedFrame
) -> list[tuple[Mask, float]]:
    """Return the mask and score with which each object in `decoded_frame` would start a track."""
    detections = detector(decoded_frame)
    prompts = [Prompt(k, 0, box=each.box, hint_mask=each.mask) for k, each in enumerate(detections)]
    objects = create_objects(engine, decoded_frame, prompts)
    return [(each.mask, detections[k].score) for k, each in objects.items()]


def report_coco_ap(coco: COCO, targets: Sequence[tuple[int, int]], results: list[dict]) -> None:
    """Print the mask AP of `results`, counting only the (image id, category id) in `targets`."""
    annotations = coco.dataset["annotations"]
    coco.dataset["annotations"] = [
        x for x in annotations if (x["image_id"], x["category_id"]) in targets
    ]
    coco.dataset.setdefault("info", {})
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "segm")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("sets", nargs="*", default=SETS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--episodes", type=int, default=240, help="Of COCO, over its 80 classes.")
    parser.add_argument("--unnamed", action="store_true")
    parser.add_argument("--default-mode", action="store_true")
    arguments = parser.parse_args()
    benchmark = Benchmark(
        arguments.root,
        arguments.device,
        arguments.stride,
        arguments.unnamed,
        arguments.default_mode,
    )
    for name in arguments.sets:
        if name in TRACKING_EXAMPLES:
            benchmark.report_tracking(name)
        elif name == "coco":
            benchmark.report_coco(arguments.episodes)
        else:
            getattr(benchmark, f"report_{name}")()


if __name__ == "__main__":
    main()
