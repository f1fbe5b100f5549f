"""Exports applied with `carq edit --labels`: only what a user edited may change the result."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from editing_helpers import (
    get_masks,
    make_box_mask,
    make_video,
    read_video,
    render_footage,
    replace_masks,
    save_result,
)
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from media_helpers import create_test_video
from PIL import Image

from carq_cli import formats
from carq_cli.annotations import Box, Category, Frame, Point, Track, Video
from carq_cli.editing import (
    Result,
    add,
    apply_labels,
    confirm,
    delete,
    merge,
    read_labels,
    rename,
    split,
)
from carq_cli.formats import detect
from carq_cli.formats.export import export
from carq_cli.formats.filters import Filters, remap_tracks
from carq_cli.mask import Mask, subtract_mask
from carq_cli.prompts import Prompt
from carq_cli.results.changes import Change
from carq_cli.results.record import VERSION, ResultRecord, write_record
from carq_cli.storage.files import RECORD_PATH

FORMAT_NAMES = [
    name for name, spec in formats.WRITERS.items() if not spec.is_rendering and name != "csv"
]
MASK_FORMAT_NAMES = [name for name in FORMAT_NAMES if name != "mot"]
CATEGORIES = [
    Category(1, "person"),
    Category(2, "coffee  Cup"),
    Category(5, "car"),
    Category(6, "pedestrian"),
    Category(7, "object"),
    Category(9, "sky", isthing=False),
]
HEIGHT, WIDTH, FRAME_COUNT = 12, 16, 7


def build_random_video(seed, max_track_id, frames_directory):
    """Build masks with holes, several parts, gaps and overlaps, some of them confirmed."""
    rng = np.random.default_rng(seed)
    ids = sorted((rng.choice(max_track_id, 6, replace=False) + 1).tolist())
    category_ids = [1, *rng.choice([1, 2, 5, 6, 7], 4).tolist(), 9]
    scores = [0.99, *rng.uniform(0.1, 0.9, 5).round(3).tolist()]
    tracks = {
        id: Track(id, category_id, score, iscrowd=bool(id == ids[1] and rng.random() < 0.3))
        for id, category_id, score in zip(ids, category_ids, scores, strict=True)
    }
    frames = []
    for index in range(FRAME_COUNT):
        masks = {}
        for id in ids:
            if (index, id) == (0, ids[0]) or (index != 3 and rng.random() < 0.6):
                pixels = np.zeros((HEIGHT, WIDTH), bool)
                top, left, height, width = rng.integers((0, 0, 1, 1), (HEIGHT, WIDTH, 9, 9))
                window = pixels[top : top + height, left : left + width]
                window[:] = rng.random(window.shape) < rng.choice([0.5, 0.9, 1])
                window[0, 0] = True
                masks[id] = Mask.from_array(pixels)
        confirmed = frozenset(id for id in ids if rng.random() < 0.05)
        frames.append(Frame(index, masks, scores=dict.fromkeys(masks, 0.5), confirmed=confirmed))
    frames = [replace(frame, name=f"{frame.index:03d}.png") for frame in frames]
    return Video("clip", WIDTH, HEIGHT, CATEGORIES, tracks, frames, frames_directory)


@pytest.fixture(scope="module")
def frames_directory(tmp_path_factory):
    (directory := tmp_path_factory.mktemp("footage") / "clip").mkdir()
    for index in range(FRAME_COUNT):
        Image.new("RGB", (WIDTH, HEIGHT), (index,) * 3).save(directory / f"{index:03d}.png")
    return directory


def apply_file(result_directory, labels_path):
    """Return the change that `carq edit --labels` makes, without spreading, and the new video."""
    result = Result(result_directory)
    labels = read_labels(
        labels_path,
        result.video,
        exports=result.exports,
        changes=result.iter_changes_since_export(),
    )
    video = apply_labels(result.video, labels, None)
    return Change.from_videos(result.video, video), video


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
@settings(
    max_examples=8,
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    seed=st.integers(0, 2**32),
    max_track_id=st.sampled_from([6, 300, 3000]),
    first_index=st.sampled_from([0, 0, 2]),
    filters=st.builds(
        Filters,
        classes=st.sampled_from([(), ("person", "car")]),
        min_score=st.sampled_from([None, 0.5]),
        stride=st.integers(1, 3),
    ),
)
def test_an_unedited_export_changes_nothing(
    frames_directory, format_name, seed, max_track_id, first_index, filters
):
    video = build_random_video(seed, max_track_id, frames_directory)
    shifted_frames = zip(video.frames, video.frames[first_index:], strict=False)
    frames = [replace(frame, index=other.index, name=other.name) for frame, other in shifted_frames]
    with tempfile.TemporaryDirectory() as directory:
        result_directory = save_result(replace(video, frames=frames), Path(directory, "result"))
        export(result_directory, format_name, Path(directory, "full"))
        path = export(result_directory, format_name, Path(directory, "filtered"), filters)
        assert apply_file(result_directory, path)[0] == Change()


def build_scene():
    """Build two people and a car. Track 2 has a hole, and the lowest score."""
    ring = subtract_mask(make_box_mask(30, 4), make_box_mask(33, 7, 3, 3))
    video = make_video(
        [{1: make_box_mask(2 * t, 4), 2: ring, 3: make_box_mask(60, 30)} for t in range(4)], {3: 2}
    )
    return replace(video, tracks=video.tracks | {2: Track(2, 1, 0.4)})


@pytest.fixture
def scene(tmp_path):
    return render_footage(build_scene(), tmp_path / "scene")


def apply_edited_export(scene, edited_video, format_name, directory):
    """Export `scene`, and apply the file that an edit of that export to `edited_video` gives."""
    export(save_result(scene, directory / "result"), format_name, directory / "unedited")
    path = export(save_result(edited_video, directory / "copy"), format_name, directory / "edited")
    return apply_file(directory / "result", path)


@pytest.mark.parametrize("max_track_id", [3, 2000])
@pytest.mark.parametrize("format_name", MASK_FORMAT_NAMES)
def test_an_edit_of_one_row_of_pixels_is_applied(scene, tmp_path, format_name, max_track_id):
    scene = remap_tracks(scene, {1: 1, 2: 2, 3: max_track_id})
    scene = replace(scene, frames=list(scene.frames))
    edited_video = replace_masks(scene, max_track_id, {2: make_box_mask(60, 30, 10, 11)})
    change, video = apply_edited_export(scene, edited_video, format_name, tmp_path)
    assert get_masks(video) == get_masks(edited_video)
    assert change.track_ids == {max_track_id} and list(change.frames) == [2]
    assert video.frames[2].confirmed == {max_track_id}


@pytest.mark.parametrize("format_name", sorted(set(MASK_FORMAT_NAMES) - {"yolo", "cvat-video"}))
def test_filling_a_hole_is_an_edit_in_a_format_of_masks(scene, tmp_path, format_name):
    edited_video = replace_masks(scene, 2, {1: make_box_mask(30, 4)})
    _, video = apply_edited_export(scene, edited_video, format_name, tmp_path)
    assert get_masks(video) == get_masks(edited_video)


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_deletions_in_an_export_are_applied(scene, tmp_path, format_name):
    edited_video = replace_masks(delete(scene, 2), 1, {1: None})
    change, video = apply_edited_export(scene, edited_video, format_name, tmp_path)
    assert get_masks(video) == get_masks(edited_video)
    assert (change.track_ids, change.removed) == ({1, 2}, [2])


@pytest.mark.parametrize("format_name", sorted(set(FORMAT_NAMES) - {"davis", "mot"}))
def test_a_changed_class_is_applied(scene, tmp_path, format_name):
    change, video = apply_edited_export(scene, rename(scene, 3, "person"), format_name, tmp_path)
    assert (change.track_ids, change.frames, video.tracks[3].category_id) == ({3}, {}, 1)


def test_a_moved_mot_box_is_redrawn(scene, tmp_path, spreader):
    wrong_video = replace_masks(scene, 3, {2: make_box_mask(50, 30)})
    path = export(save_result(scene, tmp_path / "result"), "mot", tmp_path / "out")
    video = apply_labels(wrong_video, read_labels(path, wrong_video), spreader)
    assert get_masks(video) == get_masks(scene)


@pytest.mark.parametrize("left", [58, 80])
def test_a_mot_box_without_a_class_renames_no_track(scene, tmp_path, left):
    (path := tmp_path / "boxes.txt").write_text(f"1,3,{left},31,10,10,1,-1,-1,-1\n")
    labels = read_labels(path, scene)
    assert [c.name for c in labels.categories] == ["car" if left == 58 else "pedestrian"]


@pytest.mark.parametrize("was_exported", [False, True])
@pytest.mark.parametrize("format_name", MASK_FORMAT_NAMES)
def test_a_file_of_one_corrected_track_changes_only_that(
    scene, tmp_path, format_name, was_exported
):
    result_directory = save_result(scene, tmp_path / "result")
    if was_exported:
        export(result_directory, format_name, tmp_path / "full")
    one_track = replace_masks(delete(delete(scene, 2), 3), 1, {1: make_box_mask(2, 4, 11, 10)})
    path = export(save_result(one_track, tmp_path / "copy"), format_name, tmp_path / "one")
    assert apply_file(result_directory, path)[0].track_ids == {1}


def test_an_omitted_track_is_kept_and_reported_without_an_export(carq, scene, tmp_path):
    path = save_result(delete(scene, 2), tmp_path / "copy")
    run = carq("edit", save_result(scene, tmp_path / "result"), "--labels", path)
    assert run.out == "nothing changed\n" and "are kept (2)" in run.err


@pytest.mark.parametrize("format_name", sorted(set(MASK_FORMAT_NAMES) - {"yolo"}))
def test_an_unedited_export_needs_no_footage(carq, tmp_path, format_name):
    result_directory = save_result(build_scene(), tmp_path / "result")
    carq("export", result_directory, "--to", format_name, "-o", tmp_path / "out")
    run = carq("edit", result_directory, "--labels", tmp_path / "out")
    assert (run.status, run.out) == (0, "nothing changed\n")


@pytest.mark.parametrize("format_name", ["cvat", "cvat-video", "yolo"])
def test_an_unedited_export_of_non_square_pixels_changes_nothing(tmp_path, format_name):
    footage = create_test_video(tmp_path / "scene.mp4", "-vf setsar=3/2", frames=4, size="64x48")
    video = replace_masks(
        replace(build_scene(), source=footage), 3, {0: make_box_mask(61, 30, 7, 7)}
    )
    assert apply_edited_export(video, video, format_name, tmp_path)[0] == Change()


def test_a_track_added_after_an_export_is_kept(carq, scene, tmp_path):
    result_directory = save_result(scene, tmp_path / "result")
    path = export(result_directory, "coco", tmp_path / "before.json")
    Result(result_directory).apply(
        "add", lambda video: add(video, "car", Prompt(0, 1, make_box_mask(80, 4)), None)
    )
    export(result_directory, "coco", tmp_path / "after.json")
    assert carq("edit", result_directory, "--labels", path).out == "nothing changed\n"


def test_a_deletion_in_a_format_that_segment_wrote_is_applied(carq, scene, tmp_path):
    result_directory = save_result(scene, tmp_path / "result")
    record = ResultRecord(VERSION, "", "", "job", files={"mots": ["mots.txt"]})
    write_record(record, result_directory / RECORD_PATH)
    formats.write("mots", delete(scene, 2), tmp_path)
    Result(result_directory).apply(
        "add", lambda video: add(video, "car", Prompt(0, 1, make_box_mask(80, 4)), None)
    )
    run = carq("edit", result_directory, "--labels", tmp_path / "mots.txt")
    assert "track 2: removed" in run.out and 4 in read_video(result_directory).tracks


@pytest.mark.parametrize("format_name", ["coco", "panoptic", "yolo", "davis"])
def test_an_unedited_set_of_two_videos_changes_nothing(scene, tmp_path, format_name):
    other = replace(render_footage(build_scene(), tmp_path / "another"), name="another")
    directories = [
        save_result(video, tmp_path / "results" / video.name) for video in (other, scene)
    ]
    path = export(directories, format_name, tmp_path / "set")
    assert [apply_file(directory, path)[0] for directory in directories] == [Change()] * 2


@pytest.mark.parametrize("format_name", ["coco-video", "coco", "cvat", "cvat-video", "mot"])
def test_unedited_boxes_and_clicks_change_nothing(scene, tmp_path, format_name):
    clicks = (Point(5.5, 40), Point(9, 44, inside=False))
    frame = replace(scene.frames[0], boxes={4: Box(80, 2, 90.5, 9)}, points={5: clicks})
    tracks = scene.tracks | {4: Track(4, 1), 5: Track(5, 1)}
    video = replace(scene, tracks=tracks, frames=[frame, *scene.frames[1:]])
    assert apply_edited_export(video, video, format_name, tmp_path)[0] == Change()


@pytest.mark.parametrize("format_name", ["coco", "panoptic", "cvat", "cvat-video"])
def test_confirmations_survive_an_export(scene, tmp_path, format_name):
    video = delete(confirm(scene, 1, 1), 3, 2, 2)
    path = export(save_result(video, tmp_path / "result"), format_name, tmp_path / "out")
    restored = read_video(export(path, "coco-video", tmp_path / "back.json"))
    assert [frame.confirmed for frame in restored.frames] == [set(), {1}, {3}, set()]


@pytest.mark.parametrize("format_name", ["coco", "panoptic"])
def test_confirmations_survive_a_training_set(scene, tmp_path, format_name):
    video = confirm(scene, 1, 1)
    other = replace(video, name="another")
    directories = [save_result(each, tmp_path / "results" / each.name) for each in (other, video)]
    videos = formats.read(export(directories, format_name, tmp_path / "set"))
    assert [each.frames[1].confirmed for each in videos] == [{1}, {4}]


LATER_EDITS = [
    lambda video: replace_masks(video, 1, {1: make_box_mask(2, 4, 14, 14)}),
    lambda video: replace_masks(video, 1, {1: make_box_mask(2, 4, 16, 16)}),
    lambda video: rename(video, 1, "horse"),
    lambda video: delete(video, 1, 3, 3),
    lambda video: delete(video, 2),
    lambda video: split(video, 3, 2),
    lambda video: add(video, "car", Prompt(0, 1, make_box_mask(80, 4)), None),
]


def edit_result(directory, edits):
    """Apply each of `edits` as an undo step, and return the result's video."""
    result = Result(directory)
    for edit in edits:
        result.apply("edit", edit)
    return result.video


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_an_unedited_export_reverts_no_later_edit(carq, scene, tmp_path, format_name):
    result_directory = save_result(scene, tmp_path / "result")
    path = export(result_directory, format_name, tmp_path / "out")
    for edit in LATER_EDITS:
        edit_result(result_directory, [edit])
        assert apply_file(result_directory, path)[0] == Change()
    run = carq("edit", result_directory, "--labels", path)
    assert run.out == "nothing changed\n" and "predates" in run.err


@pytest.mark.parametrize("format_name", MASK_FORMAT_NAMES)
def test_corrections_in_an_old_export_are_merged_with_later_edits(scene, tmp_path, format_name):
    result_directory = save_result(scene, tmp_path / "result")
    corrected_mask, new_mask = make_box_mask(60, 30, 12, 12), make_box_mask(10, 30)
    copy = add(replace_masks(scene, 3, {3: corrected_mask}), "car", Prompt(0, 1, new_mask), None)
    path = export(save_result(copy, tmp_path / "copy"), format_name, tmp_path / "edited")
    expected = get_masks(edit_result(result_directory, LATER_EDITS))
    expected[3][4], expected[1][6] = corrected_mask, new_mask
    _, video = apply_file(result_directory, path)
    assert get_masks(video) == expected
    assert video.tracks[1] == Result(result_directory).video.tracks[1]
    edit_result(result_directory, [lambda _: video])
    assert apply_file(result_directory, path)[0] == Change()


def test_an_export_made_after_an_edit_can_revert_it(scene, tmp_path):
    result_directory = save_result(scene, tmp_path / "result")
    edit_result(result_directory, LATER_EDITS[:1])
    export(result_directory, "coco", tmp_path / "out")
    path = export(save_result(scene, tmp_path / "copy"), "coco", tmp_path / "edited")
    assert get_masks(apply_file(result_directory, path)[1]) == get_masks(scene)


@pytest.fixture
def decimal_scene(scene):
    """`scene` with frames in the order of 0.2.0, which read 05 after a dot as 5."""
    names = ["7.1.png", "7.2.png", "7.05.png", "7.15.png"]
    for frame, name in zip(scene.frames, names, strict=True):
        (scene.source / frame.name).rename(scene.source / name)
    return replace(scene, frames=[replace(f, name=names[f.index]) for f in scene.frames])


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_labels_pair_with_a_result_in_another_frame_order(decimal_scene, tmp_path, format_name):
    assert apply_edited_export(decimal_scene, decimal_scene, format_name, tmp_path)[0] == Change()


def test_a_result_in_another_frame_order_prompts_its_own_images(decimal_scene, tmp_path):
    path = save_result(decimal_scene, tmp_path / "result")
    labels = detect.read_footage_labels(path, decimal_scene.source)
    assert [(f.index, f.masks[1].box[0]) for f in labels.frames] == [(0, 4), (1, 0), (2, 6), (3, 2)]


def test_a_davis_export_of_a_video_called_frames_is_found(scene, tmp_path):
    video = replace(scene, name="frames")
    assert apply_edited_export(video, video, "davis", tmp_path)[0] == Change()


def test_an_export_with_renumbered_ids_reverts_no_later_split(scene, tmp_path):
    result_directory = save_result(remap_tracks(scene, {1: 1, 2: 2, 3: 2000}), tmp_path / "result")
    path = export(result_directory, "davis", tmp_path / "out")
    edit_result(result_directory, [lambda video: split(video, 2000, 2)])
    assert apply_file(result_directory, path)[0] == Change()


def test_a_filtered_export_reverts_no_later_merge(scene, tmp_path):
    result_directory = save_result(scene, tmp_path / "result")
    path = export(result_directory, "coco", tmp_path / "out", Filters(classes=("person",)))
    edit_result(result_directory, [lambda video: merge(video, 1, 3)])
    assert apply_file(result_directory, path)[0] == Change()
