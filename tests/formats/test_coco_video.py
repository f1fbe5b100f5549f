"""The COCO-video format: round trips, long videos in parts, and invalid files."""

import json
import pickle
from dataclasses import replace

import pytest
from formats_helpers import edit_json, load_json, make_rectangle_mask, make_street_video

from carq_cli import formats
from carq_cli.annotations import Box, Frame, Point, Track
from carq_cli.errors import CarqError

MASK = make_rectangle_mask(2, 3, 6, 4)


def make_overlapping_tracks_video(length):
    """Return `length` frames in which a track starts every 20 frames and lasts for 30."""
    frames = [
        Frame(2 * i, dict.fromkeys({i // 20 + 1, max(i - 10, 0) // 20 + 1}, MASK), i / 8)
        for i in range(length)
    ]
    tracks = {id: Track(id, 1, 0.5) for frame in frames for id in frame.masks}
    return replace(make_street_video(), tracks=tracks, frames=frames)


def write_coco_video_file(video, directory):
    return formats.write("coco-video", video, directory)[0]


@pytest.mark.parametrize("length", [450, 2000, 2001, 2345])
def test_every_field_survives_a_round_trip(length, tmp_path):
    video = make_overlapping_tracks_video(length)
    frames = list(video.frames)
    frames[5] = replace(frames[5], scores={1: 0.25}, confirmed=frozenset({1, 900}))
    frames[401] = replace(frames[401], boxes={901: Box(1.5, 2, 3, 4)}, covered={1: MASK})
    frames[-2] = replace(frames[-2], points={1: (Point(1, 2), Point(3, 4, inside=False))})
    frames[-1] = Frame(frames[-1].index, {}, labelled=False)
    tracks = {
        **video.tracks,
        1: Track(1, 1, 0.5, runner_up=(3, 0.25), links=((8, 0.5),), occlusion=0.75),
        **{id: Track(id, 3) for id in (900, 901, 902)},
    }
    video = replace(video, tracks=tracks, frames=frames)
    (restored,) = formats.read(write_coco_video_file(video, tmp_path))
    assert replace(restored, frames=list(restored.frames)) == video
    copy = pickle.loads(pickle.dumps(restored.frames))
    assert [copy[401], copy[-1], copy[198:203]] == [frames[401], frames[-1], frames[198:203]]
    assert (len(load_json(tmp_path / "annotations.json")["videos"]) == 1) == (length <= 2000)


def test_a_long_video_is_linear_in_size_and_valid_youtube_vis(tmp_path):
    sizes = [
        write_coco_video_file(make_overlapping_tracks_video(length), tmp_path).stat().st_size
        for length in (2400, 4800)
    ]
    assert sizes[1] < 2.1 * sizes[0]
    content = load_json(tmp_path / "annotations.json")
    videos = {video["id"]: video for video in content["videos"]}
    entries = content["annotations"]
    assert len({entry["id"] for entry in entries}) == len(entries)
    assert len({video["file_names"][0].split("/")[0] for video in videos.values()}) == len(videos)
    assert sum(video["length"] for video in videos.values()) == 4800
    for entry in entries:
        video = videos[entry["video_id"]]
        lengths = {len(entry[key]) for key in ("segmentations", "bboxes", "areas")}
        assert lengths == {video["length"]} == {len(video["file_names"])}
        assert [bool(mask) * 24 for mask in entry["segmentations"]] == [
            area or 0 for area in entry["areas"]
        ]


def test_trackeval_opens_every_part(tmp_path):
    import trackeval

    path = write_coco_video_file(
        make_overlapping_tracks_video(2100), tmp_path / "gt" / "youtube_vis_val"
    )
    (results := tmp_path / "trackers/youtube_vis_val/carq/data").mkdir(parents=True)
    (results / "a.json").write_text(json.dumps(load_json(path)["annotations"]))
    edit_json(path, lambda content: content["annotations"].clear())  # It takes RLE from trackers.
    directories = {"GT_FOLDER": f"{tmp_path}/gt/", "TRACKERS_FOLDER": f"{tmp_path}/trackers/"}
    dataset = trackeval.datasets.YouTubeVIS(directories | {"SPLIT_TO_EVAL": "val"})
    parts = (dataset.get_raw_seq_data("carq", name) for name in dataset.seq_list)
    counts = [len(masks) for part in parts for masks in part["tracker_dets"]]
    assert counts == [len(frame.masks) for frame in make_overlapping_tracks_video(2100).frames]


def test_an_error_in_a_late_part_names_the_file(tmp_path):
    path = write_coco_video_file(make_overlapping_tracks_video(2100), tmp_path)
    edit_json(path, lambda content: content["annotations"][-1]["segmentations"].pop())
    with pytest.raises(CarqError, match=r"annotations\.json: annotation \d+: has 99 segm"):
        list(formats.read(path)[0].frames)


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0, 5, 5, 6], "frame 5 is listed twice"), ([0, 5, 4, 6], "frame 4 is listed after frame 5")],
)
def test_unordered_frame_indices_are_rejected(indices, message, tmp_path):
    path = write_coco_video_file(make_street_video(), tmp_path)
    edit_json(path, lambda content: content["videos"][0].update(frame_indices=indices))
    with pytest.raises(CarqError, match=message):
        formats.read(path)


def test_millions_of_unlisted_frames_are_rejected(tmp_path):
    path = write_coco_video_file(make_street_video(), tmp_path)
    videos = [{"id": id, "width": 32, "height": 24, "length": 2_000_000} for id in range(40)]
    edit_json(path, lambda content: content.update(videos=videos, annotations=[]))
    with pytest.raises(CarqError, match="claims 80,000,000 frames"):
        formats.read(path)
