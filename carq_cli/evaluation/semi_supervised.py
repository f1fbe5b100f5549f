"""DAVIS's semi-supervised protocol: each object is prompted in its first frame, with a fixed id."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from carq_cli.annotations import Point, Track, Video
from carq_cli.datasets import Dataset
from carq_cli.errors import CarqError
from carq_cli.evaluation import inference
from carq_cli.mask import Mask, crop_mask
from carq_cli.media.source import FrameSource
from carq_cli.metrics import jf
from carq_cli.prompts import Prompt, compute_bounding_box
from carq_cli.settings import Settings

PROMPT_TYPES = ("masks", "boxes", "clicks")


def adapt_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` with J&F as its metric. Raise CarqError if it has no masks."""
    if not dataset.is_labelled or dataset.metric == "boxes":
        raise CarqError(f"{dataset.name}: has no masks to give in the first frame")
    return replace(dataset, metric="jf")


def predict_videos(
    dataset: Dataset,
    prompt_type: str,
    settings: Settings,
    device: str = "auto",
    on_progress: Callable[[int], object] | None = None,
) -> Iterator[Video]:
    """Propagate each object of `dataset` from its first frame, as `carq segment --labels` does.

    `prompt_type` is one of `PROMPT_TYPES`. `on_progress` is called with the number of frames done.
    """
    inference.check_frames_exist(dataset)  # Fail before the slow import of torch.

    from carq_cli.devices import select_device
    from carq_cli.segmenters.memory.segmenter import PromptSegmenter
    from carq_cli.segmenters.prompts import PromptSet
    from carq_cli.stream.annotator import Annotator

    videos = {video.name: video for video in dataset.videos}

    def load_prompts(source: FrameSource) -> PromptSet:
        """Return a first-frame prompt for each ground-truth object of the video `source`."""
        truth = videos[source.name]
        prompts = build_prompts(truth, prompt_type)
        return PromptSet(truth.categories, {p.id: truth.tracks[p.id] for p in prompts}, prompts)

    segmenter = PromptSegmenter(settings, select_device(device), load_prompts=load_prompts)
    annotator = Annotator(settings, device, segmenter=segmenter)
    return inference.predict_videos(dataset, annotator, on_progress)


def build_prompts(truth: Video, prompt_type: str) -> list[Prompt]:
    """Return one prompt of `prompt_type` for each object of `truth`, from its first mask."""
    prompts: dict[int, Prompt] = {}
    objects = _select_objects(truth)
    for frame in truth.frames:
        for id, mask in frame.masks.items():
            if id in objects and id not in prompts:
                prompts[id] = _build_prompt(id, frame.index, mask, prompt_type)
    return list(prompts.values())


def score_video(truth: Video, predicted: Video) -> np.ndarray:
    """Return J and F of each object of `truth` against the same id in `predicted`, as [G, 2].

    As in the benchmark's code, the first and last frames are skipped, and void is background.
    """
    if len(truth.frames) < 3:
        raise CarqError(
            f"{truth.name}: needs three labelled frames, because the first and last are not scored"
        )
    objects = _select_objects(truth)
    frames = [
        replace(frame, masks={id: mask for id, mask in frame.masks.items() if id in objects})
        for frame in truth.frames[1:-1]
    ]
    return jf.score_video_by_id(replace(truth, tracks=objects, frames=frames), predicted)


def _select_objects(video: Video) -> dict[int, Track]:
    """Return the tracks of `video` that are neither stuff nor crowds."""
    things = {category.id for category in video.categories if category.isthing}
    return {id: t for id, t in video.tracks.items() if t.category_id in things and not t.iscrowd}


def _build_prompt(id: int, frame_index: int, mask: Mask, prompt_type: str) -> Prompt:
    """Return `mask`, its bounding box or its innermost point as a prompt, by `prompt_type`."""
    if prompt_type == "masks":
        return Prompt(id, frame_index, mask=mask)
    if prompt_type == "boxes":
        return Prompt(id, frame_index, box=compute_bounding_box(mask))
    return Prompt(id, frame_index, points=(_find_innermost_point(mask),))


def _find_innermost_point(mask: Mask) -> Point:
    """Return the pixel of `mask` that is farthest from its boundary, as a simulated click."""
    from scipy.ndimage import distance_transform_edt

    pixels, left, top = crop_mask(mask)
    distances = distance_transform_edt(np.pad(pixels, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(distances.argmax(), distances.shape)
    return Point(left + int(x), top + int(y))
