import msgspec
import pytest
from editing_helpers import (
    get_masks,
    make_box_mask,
    make_two_track_video,
    make_video,
    read_video,
    replace_masks,
    save_result,
)

from carq_cli import formats
from carq_cli.editing import (
    Result,
    add,
    apply_labels,
    combine,
    commands,
    confirm,
    delete,
    merge,
    read_labels,
    split,
    swap_tracks,
)
from carq_cli.errors import CarqError
from carq_cli.prompts import Prompt
from carq_cli.segmenters.examples.collection import sample_deleted_objects


def add_kite(video):
    return add(video, "kite", Prompt(0, 0, make_box_mask(80, 30)), None)


@pytest.mark.parametrize("option", ["--delete=2", "--merge=1,2"])
@pytest.mark.parametrize("format", ["coco-video", "coco", "cvat"])
def test_removed_id_is_not_reused_after_an_export(carq, result_directory, tmp_path, option, format):
    carq("edit", result_directory, option)
    (tmp_path / "export").mkdir()
    formats.write(format, read_video(result_directory), tmp_path / "export")
    assert list(add_kite(read_video(tmp_path / "export")).tracks) == [1, 3]


def test_id_removed_during_a_slow_edit_is_not_reused(result_directory):
    result = Result(result_directory)

    def add_slowly(video):
        if not result.undoable:
            result.apply("add", lambda video: split(video, 2, 10))
            result.apply("merge", lambda video: merge(video, 2, 3))
        return add_kite(video)

    assert result.apply("slow", add_slowly).created == [4]


def test_swap_exchanges_masks_from_a_frame_on(carq, result_directory, ground_truth):
    assert carq("edit", result_directory, "--swap", "1,2@12").status == 0
    swapped = read_video(result_directory)
    person, car = get_masks(ground_truth, 1), get_masks(ground_truth, 2)
    assert get_masks(swapped, 1) == person[:12] + car[12:]
    assert get_masks(swapped, 2) == car[:12] + person[12:]
    assert swapped.tracks == ground_truth.tracks


def test_swap_removes_an_emptied_track_and_rejects_empty_ranges():
    video = make_two_track_video()
    swapped = swap_tracks(split(video, 1, 10), 1, 3, 10)
    assert (list(swapped.tracks), get_masks(swapped)) == ([1, 2], get_masks(video))
    for other_id, frame, expected_message in (1, 0, "different"), (2, 20, "before frame 20"):
        with pytest.raises(CarqError, match=expected_message):
            swap_tracks(video, 1, other_id, frame)


def test_batch_is_one_undo_step(result_directory, ground_truth):
    result, deletions = Result(result_directory), [{"type": "Delete", "id": id} for id in (1, 2)]
    batch = msgspec.convert({"type": "Batch", "commands": deletions}, commands.JsonCommand)
    result.apply(str(batch), lambda video: batch.load_inputs(result).apply_to(video, None))
    assert not result.video.tracks
    assert result.undo() == "Deleted object 1, and 1 more edit"
    assert get_masks(result.video) == get_masks(ground_truth)


@pytest.mark.parametrize(
    "edit",
    [
        lambda video: video,
        lambda video: delete(video, 1),
        lambda video: delete(video, 1, 2, 19),
        lambda video: delete(delete(video, 1, 2, 19), 1),
        lambda video: delete(delete(split(split(video, 1, 7), 3, 14), 1), 4),
        lambda video: merge(video, 1, 2),
    ],
    ids=["unedited", "deleted", "range", "range-then-rest", "parts", "merged"],
)
def test_finding_objects_again_adds_nothing(tmp_path, edit):
    found = make_two_track_video()
    video = read_video(save_result(edit(combine(make_video([{}] * 20), found)), tmp_path))
    assert get_masks(combine(video, found)) == get_masks(video)
    assert combine(video, found).tracks == video.tracks


def test_deleted_fragment_does_not_block_the_whole_object():
    found = make_two_track_video()
    video = delete(replace_masks(found, 1, dict.fromkeys(range(3, 20))), 1)
    assert get_masks(combine(video, found), 3) == get_masks(found, 1)


def test_nested_object_of_another_class_is_added_once_if_allowed():
    video = make_video([{1: make_box_mask(0, 0, 40, 40)}])
    found = make_video([{1: make_box_mask(5, 5)}], {1: 2})
    assert list(combine(video, found).tracks) == [1]
    once = combine(video, found, allow_nested=True)
    assert get_masks(once, 2) == [make_box_mask(5, 5)]
    assert combine(once, found, allow_nested=True) == once


def test_deleted_objects_are_listed_unless_they_were_added_again():
    mask = make_box_mask(80, 30)
    video = delete(make_video([{1: mask}, {}, {1: mask}], {1: 2}), 1)
    for edited, indices in (video, [0, 2]), (add_kite(video), [2]):
        prompts = [sample.prompt for sample in sample_deleted_objects([edited])]
        assert [(p.frame, p.mask) for p in prompts] == [(index, mask) for index in indices]


def test_export_has_no_mask_of_a_deleted_track(carq, result_directory, ground_truth, tmp_path):
    counts = ground_truth.frames[0].masks[2].counts
    carq("edit", result_directory, "--delete", 2)
    carq("export", result_directory, "--to", "coco-video", "-o", tmp_path / "out.json")
    assert counts in (result_directory / "annotations.json").read_text()
    assert counts not in (tmp_path / "out.json").read_text()


def test_swap_gives_a_full_score_to_the_track_that_receives_a_confirmed_mask():
    swapped = swap_tracks(confirm(make_two_track_video(), 1, 15), 1, 2, 10)
    assert swapped.frames[15].confirmed == {2} and swapped.tracks[2].score == 1


def test_shape_without_an_id_does_not_take_a_deleted_id(result_directory):
    result = Result(result_directory)
    result.apply("delete", lambda video: delete(video, 2))
    shape = {"label": "kite", "shape_type": "polygon", "points": [[80, 30], [90, 30], [90, 40]]}
    document = {"imagePath": "003.png", "imageHeight": 48, "imageWidth": 96, "shapes": [shape]}
    (path := result_directory.with_name("003.json")).write_bytes(msgspec.json.encode(document))
    labels = read_labels(path, result.video)
    assert result.apply("labels", lambda video: apply_labels(video, labels, None)).created == [3]
