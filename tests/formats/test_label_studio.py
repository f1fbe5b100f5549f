"""Label Studio's JSON export of images and videos."""

import pytest
from formats_helpers import make_rectangle_mask, write_file, write_image
from media_helpers import run_ffmpeg

from carq_cli import formats
from carq_cli.annotations import Box, Point
from carq_cli.errors import CarqError


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """Six frames at 12 frames a second."""
    path = tmp_path_factory.mktemp("footage") / "yard.mp4"
    run_ffmpeg("-f", "lavfi", "-i", "color=size=32x24:rate=12", "-frames:v", "6", path)
    return path


def create_task(name, *results, **fields):
    results = [{"from_name": "label", "id": f"r{i}", **each} for i, each in enumerate(results)]
    annotation = {"result": results, **fields}
    return {"data": {"file": f"/data/upload/2/0a1b2c3d-{name}"}, "annotations": [annotation]}


def create_track(rate, *keyframes):
    """Each keyframe is a frame number, a left edge in percent, and `enabled`."""
    sequence = [
        {"frame": n, "time": n / rate, "enabled": on, "x": x, "y": 25, "width": 25, "height": 50}
        for n, x, on in keyframes
    ]
    value = {"labels": ["goat"], "sequence": sequence, "framesCount": rate // 2, "duration": 0.5}
    return {"type": "videorectangle", "value": value}


@pytest.mark.parametrize(
    ("track", "expected_lefts"),
    [
        (create_track(12, (2, 0, True), (4, 50, True)), [None, 0, 8, 16, 16, 16]),
        (create_track(12, (1, 0, True), (3, 50, False), (5, 25, False)), [0, 8, 16, None, 8, None]),
        (create_track(24, (3, 0, True), (7, 50, True)), [None, 0, 8, 16, 16, 16]),
        (create_track(24, (12, 25, True)), [None] * 5 + [8]),
    ],
)
def test_video_track_is_interpolated_at_the_footage_rate(track, expected_lefts, footage, tmp_path):
    write_file(tmp_path / "export.json", [create_task("yard.mp4", track)])
    for path in footage, footage.parent:
        (video,) = formats.read(tmp_path, path)
        expected = [{} if x is None else {1: Box(x, 6, x + 8, 18)} for x in expected_lefts]
        assert [frame.boxes for frame in video.frames] == expected
        assert (video.source, video.categories[0].name) == (footage, "goat")


def test_video_needs_matching_footage(footage, tmp_path):
    task = create_task("yard.mp4", create_track(24, (40, 0, True)))
    path = write_file(tmp_path / "export.json", [task])
    with pytest.raises(CarqError, match=r"yard was not found; .*--footage"):
        formats.read(path)
    with pytest.raises(CarqError, match="frame 40 is after the end"):
        formats.read(path, footage)


def encode_brush(mask):
    """One run of four equal bytes for each pixel."""
    header = f"{mask.width * mask.height * 4:032b}{7:05b}" + f"{2:04b}" * 4
    bits = header + "".join(f"100{3:03b}{255 * int(on):08b}" for on in mask.to_array().ravel())
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def test_image_region_types_are_read(tmp_path):
    image, square = write_image(tmp_path / "images/a.png"), make_rectangle_mask(8, 6, 8, 6)
    box = {"x": 50, "y": 25, "width": 25, "height": 25, "rotation": 90}
    points = [[25, 25], [50, 25], [50, 50], [25, 50]]
    ellipse = {"x": 50, "y": 50, "radiusX": 25, "radiusY": 12.5, "rotation": 90}
    task = create_task(
        "a.png",
        {"type": "rectangle", "id": "b", "value": box},
        {"type": "labels", "id": "b", "value": {**box, "labels": ["crate"]}},
        {"type": "polygonlabels", "value": {"points": points, "polygonlabels": ["mat"]}},
        {"type": "brushlabels", "value": {"rle": encode_brush(square), "brushlabels": ["mat"]}},
        {"type": "ellipselabels", "value": {**ellipse, "ellipselabels": ["egg"]}},
        {"type": "keypointlabels", "value": {"x": 25, "y": 50, "keypointlabels": ["egg"]}},
        {"type": "choices", "value": {"choices": ["sunny"]}},
    )
    skipped = create_task("b.png", was_cancelled=True)
    (video,) = formats.read(write_file(tmp_path / "export.json", [task, skipped]))
    (frame,) = video.frames
    assert (frame.boxes, frame.points) == ({1: Box(10, 6, 16, 14)}, {5: (Point(8, 12),)})
    assert (frame.masks[2], frame.masks[3], frame.masks[4].box) == (square, square, (13, 4, 6, 16))
    assert [category.name for category in video.categories] == ["crate", "mat", "egg"]
    assert video.source / frame.name == image


@pytest.mark.parametrize(
    ("result", "annotation_count", "message"),
    [
        ({"type": "vectorlabels"}, 1, "'vector' is not supported"),
        ({"type": "brushlabels", "value": {"rle": [0]}}, 1, "truncated"),
        ({"type": "rectangle", "value": {"labels": ["a", "b"]}}, 1, "needs one class"),
        ({"type": "choices"}, 2, "has 2 annotations"),
    ],
)
def test_unsupported_or_ambiguous_content_is_rejected(result, annotation_count, message, tmp_path):
    task = create_task("a.png", {**result, "original_width": 32, "original_height": 24})
    task["annotations"] *= annotation_count
    with pytest.raises(CarqError, match=message):
        formats.read(write_file(tmp_path / "export.json", [task]))
