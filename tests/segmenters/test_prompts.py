"""Conversion of `--object` and `--labels` to prompts."""

import subprocess
import sys

import numpy as np
import pytest
from footage import HEIGHT, WIDTH, write_clip

from carq_cli.annotations import Box, Category, Frame, Point, Track, Video
from carq_cli.errors import CarqError, UsageError
from carq_cli.mask import Mask
from carq_cli.media.frames import open_source
from carq_cli.prompts import Prompt
from carq_cli.segmenters.prompts import collect_prompts, convert_labels_to_prompts
from carq_cli.settings import Settings

BOX = Box(10, 10, 30, 30)
MASK = Mask.from_crop(np.ones((5, 5), bool), 3, 3, HEIGHT, WIDTH)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A source of twelve frames."""
    return open_source(write_clip(tmp_path_factory.mktemp("given") / "clip.mp4"))


def list_absences(clip, frames, crowd=False):
    """Return the (id, frame index) of each absence prompt that the labelled `frames` give."""
    tracks = {id: Track(id, 1, iscrowd=crowd) for id in range(1, 9)}
    labels = Video("clip", WIDTH, HEIGHT, [Category(1, "thing")], tracks, frames)
    return sorted(
        (p.id, p.frame)
        for p in convert_labels_to_prompts(labels, "it", clip).prompts
        if p.is_absent
    )


def test_each_object_spec_creates_a_track_with_a_prompt_per_frame(clip):
    specs = "a/b @ c@11:5,6+not7,8/2:1,2,160,96", "dog@0:1,1", "dog@0:9,9"
    prompt_set = collect_prompts(Settings(objects=specs), clip)
    assert prompt_set.categories == [Category(1, "a/b @ c"), Category(2, "dog")]
    assert list(prompt_set.tracks.values()) == [Track(1, 1), Track(2, 2), Track(3, 2)]
    assert prompt_set.prompts[:2] == [
        Prompt(1, 2, box=Box(1, 2, 160, 96)),
        Prompt(1, 11, points=(Point(5, 6), Point(7, 8, False))),
    ]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("dog@0:160,5", "160,5 is outside the frame, which is 160×96"),
        ("dog@0:-1,5", "outside the frame"),
        ("dog@0:5,5,50,97", "outside the frame"),
        ("dog@12:5,5", "ends before frame 12"),
        ("dog@0:5,5/99999999999999999999:5,5", "ends before frame 9999"),
        ("dog@0:not5,5", "needs a box or a click on the object"),
        ("dog@1:5,5/1:6,6", "names a frame twice"),
        ("dog@1:5,5/", "write NAME@FRAME"),
        ("dog", "write NAME@FRAME"),
        ("@1:5,5", "write NAME@FRAME"),
    ],
)
def test_invalid_object_spec_is_rejected(clip, spec, cause):
    with pytest.raises(UsageError, match=cause) as error_info:
        collect_prompts(Settings(objects=(spec,)), clip)
    assert f"--object {spec}:" in str(error_info.value)


def test_checking_prompts_needs_no_torch():
    code = "import sys, carq_cli.segmenters.prompts; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_object_specs_and_labels_get_distinct_ids(clip, tmp_path):
    (path := tmp_path / "gt.txt").write_text("1,7,-5,11,25,20,1,-1,-1,-1\n")
    prompt_set = collect_prompts(Settings(labels=str(path), objects=("dog@0:1,1",)), clip)
    assert list(prompt_set.tracks) == [7, 8]
    assert prompt_set.prompts[0].box.left == 0
    assert len({category.id for category in prompt_set.categories}) == len(prompt_set.categories)


def test_a_track_of_boxes_is_absent_where_the_file_omits_it(clip):
    frames_by_id = {1: range(8), 2: [2, 3, 6, 7], 3: [4]}
    frames = [
        Frame(t, {}, boxes={id: BOX for id in frames_by_id if t in frames_by_id[id]})
        for t in range(8)
    ]
    assert list_absences(clip, frames) == [(2, 1), (2, 4), (2, 5), (3, 3), (3, 5)]


def test_sparse_boxes_and_a_few_masks_are_propagated(clip):
    assert list_absences(clip, [Frame(t, {}, boxes={t + 1: BOX}) for t in (0, 3, 7)]) == []
    masks = [Frame(t, {1: MASK, 2: MASK} if t < 2 else {1: MASK}) for t in range(6)]
    assert list_absences(clip, masks) == []


def test_a_long_run_of_masks_ends_only_if_other_labels_continue(clip):
    frames = [Frame(t, {1: MASK, 2: MASK} if t < 5 else {1: MASK}) for t in (*range(7), 11)]
    assert list_absences(clip, frames) == [(2, 5)]


def test_labels_without_identities_and_regions_to_ignore_are_not_propagated(clip):
    masks = [Frame(t, {t + 1: MASK}) for t in range(3)]
    assert list_absences(clip, masks) == [(1, 1), (2, 0), (2, 2), (3, 1)]
    assert list_absences(clip, [Frame(5, {1: MASK})], crowd=True) == [(1, 4), (1, 6)]


def test_confirmed_absence_becomes_a_prompt(clip):
    assert list_absences(clip, [Frame(0, {1: MASK}), Frame(5, {}, confirmed=frozenset({1}))]) == [
        (1, 5)
    ]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (Frame(12, {1: MASK}), "ends before frame 12"),
        (Frame(0, {}), "labels nothing"),
        (Frame(3, {}, boxes={1: Box(200, 0, 220, 9)}), "object 1 in frame 3: 200,0,220,9 is out"),
        (Frame(3, {}, points={1: (Point(5, 96),)}), "5,96 is outside"),
    ],
)
def test_labels_outside_the_video_are_refused(clip, frame, cause):
    with pytest.raises(CarqError, match=cause):
        list_absences(clip, [frame])
