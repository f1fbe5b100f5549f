"""Which frames a training set keeps, and which split they go to."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from formats_helpers import load_json, make_rectangle_mask
from PIL import Image

import carq_cli
from carq_cli import formats
from carq_cli.annotations import AttributeRange, Category, Frame, Track, Video
from carq_cli.errors import UsageError
from carq_cli.formats.training_set.metadata import collect_metadata
from carq_cli.formats.training_set.split import split_frames
from carq_cli.results.export_log import read_export_records

CATEGORIES = [Category(id, name) for id, name in enumerate("abcde", 1)]
MASK = make_rectangle_mask(0, 0, 4, 4)


def make_video(name, frame_classes):
    """Return a video with a frame for each string of one-letter class names in `frame_classes`."""
    ids = {category.name: category.id for category in CATEGORIES}
    frames = [Frame(i, {ids[c]: MASK for c in names}, i) for i, names in enumerate(frame_classes)]
    return Video(name, 32, 24, CATEGORIES, {id: Track(id, id) for id in ids.values()}, frames)


def split_videos(videos, val):
    """Return the names of the videos in validation, and the warnings."""
    warnings = []
    splits = split_frames([collect_metadata(v, True) for v in videos], val, warnings.append)
    return {videos[index].name for index, _ in splits["val"]}, warnings


@pytest.mark.parametrize("seed", range(25))
def test_val_splits_as_many_classes_as_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    classes = [{c for c in "abcde" if rng.random() < 0.35} for _ in range(rng.integers(2, 8))]
    videos = [make_video(str(i), [names] * rng.integers(1, 9)) for i, names in enumerate(classes)]

    def find_split_classes(is_validation):
        train, val = (
            set().union(*(c for c, side in zip(classes, is_validation, strict=True) if side == s))
            for s in (False, True)
        )
        return train & val

    names, warnings = split_videos(videos, 0.2)
    split_classes = find_split_classes([video.name in names for video in videos])
    assignments = product([False, True], repeat=len(videos))
    assert len(split_classes) == max(len(find_split_classes(each)) for each in assignments)
    assert 0 < len(names) < len(videos) and split_videos(videos[::-1], 0.2)[0] == names
    named = {c for text in warnings for c in text.split(" has no ")[1].split(";")[0].split(", ")}
    assert named == set().union(*classes) - split_classes


def test_stratifying_rare_classes_keeps_the_fraction():
    classes = ["ab", "ab", "ac", "ac", "ad", "ad", "ae", "ae", *"a" * 42]
    names, warnings = split_videos([make_video(str(i), [c]) for i, c in enumerate(classes)], 0.2)
    assert len(names) == 10 and not warnings


def test_a_single_video_names_the_classes_of_one_end():
    _, warnings = split_videos([make_video("v", ["ab"] * 5 + ["a"] * 12 + ["ac"] * 3)], 0.2)
    assert [text.split(";")[0] for text in warnings[1:]] == ["train has no c", "val has no b"]


def test_near_duplicates_are_dropped_unless_corrected(tmp_path, monkeypatch, carq):
    monkeypatch.chdir(tmp_path)
    rng, frames = np.random.default_rng(0), []
    Path("frames").mkdir()
    # The scene brightens slowly up to frame 4. The small object moves in frame 9.
    for index in range(13):
        pixels = rng.integers(0, 4, (96, 128), np.uint8) + np.uint8(15 * min(index, 4))
        Image.fromarray(pixels).save(f"frames/{index}.png")
        masks = {1: make_rectangle_mask(3 * (index >= 9), 0, 4, 4, (96, 128))}
        confirmed = frozenset([1] * (index in (6, 7)))
        frames.append(Frame(index, masks, name=f"{index}.png", confirmed=confirmed))
    tracks = {1: Track(1, 1, attribute_ranges=(AttributeRange("occluded", 11, 12, "true"),))}
    video = replace(make_video("v", []), width=128, height=96, tracks=tracks, frames=frames)
    (result,) = formats.write("coco-video", replace(video, source=Path("frames")), Path("out"))
    outcome = carq("export", "out", "--to", "coco", "--drop-duplicates", "-o", "set")
    expected = [0, 2, 4, 6, 7, 9, 11]
    assert "near-duplicate frames (6 of 13)" in outcome.err
    names = [image["file_name"] for image in load_json(Path("set/coco.json"))["images"]]
    assert names == [f"{index}.png" for index in expected]
    assert read_export_records(result)[0].frame_indices == set(expected)
    with pytest.raises(UsageError, match="--drop-duplicates is for coco, yolo, panoptic"):
        carq_cli.export("out", "mots", drop_duplicates=True)
