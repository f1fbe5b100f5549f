"""Pairing of labels with images and video frames."""

from dataclasses import replace

import numpy as np
import pytest
from formats_helpers import make_rectangle_mask, make_street_video
from media_helpers import run_ffmpeg
from PIL import Image

from carq_cli import datasets, formats
from carq_cli.annotations import Box, Frame, Point
from carq_cli.errors import CarqError
from carq_cli.formats import detect
from carq_cli.formats.export import export
from carq_cli.media.frames import open_annotated_source
from carq_cli.media.images import read_image
from carq_cli.sources.pairing import align_with_source, find_video_files, pair_with_footage

MASK = make_rectangle_mask(2, 3, 6, 4)


def build_labels(*frame_keys, name="street"):
    """Return a video with one mask in each frame of `frame_keys`: an index or a file name."""
    frames = [
        Frame(key, {1: MASK}) if isinstance(key, int) else Frame(index, {1: MASK}, name=key)
        for index, key in enumerate(frame_keys)
    ]
    return replace(make_street_video(), name=name, frames=frames)


def write_images(path, names):
    path.mkdir(exist_ok=True)
    for name in names.split():
        Image.new("RGB", (32, 24)).save(path / name)
    return path


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("footage") / "clip.mp4"
    source = ["-f", "lavfi", "-i", "color=size=32x24", "-frames:v", "3"]
    run_ffmpeg(*source, path)
    return path


@pytest.mark.parametrize(
    ("frame_keys", "files", "expected_indices"),
    [
        (["00000.png", "00010.png"], "00000.jpg 00005.jpg 00010.jpg", [0, 2]),
        (["x/B.png"], "a.jpg b.jpg", [1]),
        (["b.png"], "b.jpg b.png", [1]),
        (["1a2b3c4d-b.jpg", "c_jpg.rf.9f.jpg"], "a.jpg b.jpg c.jpg", [1, 2]),
        (["0f1e2d3c__b.jpg", "0f1e2d3c__1a2b3c4d-c.jpg"], "a.jpg b.jpg c.jpg", [1, 2]),
        (["b.jpg"], "0a1e2d3c__a.jpg 0f1e2d3c__b.jpg", [1]),
        ([0, 2], "a.jpg b.jpg c.jpg", [0, 2]),
        ([1, 2], "1.jpg 2.jpg 3.jpg", [1, 2]),
        ([5, 10], "0.jpg 5.jpg 10.jpg", [1, 2]),
        (["frame_000001.png"], "a.jpg b.jpg", [1]),
        (["mask_2.png"], "img1.jpg img2.jpg", [1]),
    ],
)
def test_labels_pair_with_images_by_name_or_index(frame_keys, files, expected_indices, tmp_path):
    video = pair_with_footage(build_labels(*frame_keys), write_images(tmp_path, files))
    assert [(f.index, f.name) for f in video.frames] == [
        (i, files.split()[i]) for i in expected_indices
    ]


@pytest.mark.parametrize(
    ("frame_keys", "files", "message"),
    [
        (["a.png"], "a.jpg a.bmp", "could be a.bmp or a.jpg"),
        (["cat1.jpg"], "dog1.jpg", "none of its 1 images is cat1.jpg"),
        (["0.png", "1.png"], "1.jpg 2.jpg", "is 0.png"),
        (["x/a.jpg", "y/a.jpg"], "a.jpg", "both x/a.jpg and y/a.jpg"),
        ([3], "a.jpg", "is frame 3"),
        (["0a1e2d3c__a.jpg"], "0f1e2d3c__a.jpg", "none of its 1 images"),
        (["a.jpg"], "0a1e2d3c__a.jpg 0f1e2d3c__a.jpg", "could be"),
    ],
)
def test_missing_or_ambiguous_image_is_rejected(frame_keys, files, message, tmp_path):
    with pytest.raises(CarqError, match=message):
        pair_with_footage(build_labels(*frame_keys), write_images(tmp_path, files))


@pytest.mark.parametrize(
    ("frame_keys", "indices"),
    [
        ([2], [2]),
        (["frame_000002.PNG", "frame_000001.PNG"], [1, 2]),
        (["clip_frame_000002.jpg"], [2]),
        (["0.jpg", "2.jpg"], [0, 2]),
        (["frame_000001.jpg", "frame_000002.jpg", "frame_000003.jpg"], [0, 1, 2]),
        (["take7.jpg", "take8.jpg", "take9.jpg"], [0, 1, 2]),
    ],
)
def test_numbered_labels_pair_with_video_frames(frame_keys, indices, clip_path):
    assert [
        (f.index, f.name) for f in pair_with_footage(build_labels(*frame_keys), clip_path).frames
    ] == [(index, None) for index in indices]


@pytest.mark.parametrize(
    "frame_keys", [["1.jpg", "2.jpg"], ["a.jpg", "b.jpg", "c.jpg"], ["photo.jpg"]]
)
def test_ambiguous_frame_index_is_rejected(frame_keys, clip_path):
    with pytest.raises(CarqError, match="cannot determine the frame index"):
        pair_with_footage(build_labels(*frame_keys), clip_path)


def test_size_mismatch_is_rejected(clip_path):
    with pytest.raises(CarqError, match="is 32×24, but the labels of street are for 64×48"):
        pair_with_footage(replace(build_labels(0), width=64, height=48), clip_path)


def test_numbered_stills_pair_with_video_frames(clip_path, tmp_path):
    for index in 2, 1:
        formats.write(
            "coco", build_labels(f"frame_{index:06d}.png", name=f"{index}"), tmp_path / f"{index}"
        )
    assert [frame.index for frame in detect.read_footage_labels(tmp_path, clip_path).frames] == [
        1,
        2,
    ]


def test_video_is_selected_by_footage_name(clip_path, tmp_path):
    for name, frames in ("clip", [1, 2]), ("other", [0, 1]):
        formats.write("cvat", build_labels(*frames, name=name), tmp_path / "set" / name)
    assert [f.index for f in detect.read_footage_labels(tmp_path / "set", clip_path).frames] == [
        1,
        2,
    ]
    with pytest.raises(CarqError, match="whether clip or other"):
        detect.read_footage_labels(tmp_path / "set", write_images(tmp_path / "frames", "a.jpg"))
    assert detect.read_videos(tmp_path / "set/clip", clip_path.parent)[0].source == clip_path


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_follow_exif_orientation(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(MASK.to_array()).convert("RGB").save(tmp_path / "a.png", exif=exif)
    extra_shapes = {
        "boxes": {2: Box(2, 3, 8, 7)},
        "points": {3: (Point(3, 4),)},
        "covered": {2: MASK},
    }
    frame = Frame(0, {1: MASK}, name="a.png", **extra_shapes)
    (rotated,) = align_with_source(
        replace(make_street_video(), frames=[frame], source=tmp_path)
    ).frames
    upright = read_image(tmp_path / "a.png")[..., 0] > 0
    assert np.array_equal(rotated.masks[1].to_array(), upright)
    assert rotated.boxes[2].xywh == rotated.masks[1].box and rotated.covered[2] == rotated.masks[1]
    assert upright[int(rotated.points[3][0].y), int(rotated.points[3][0].x)]


@pytest.mark.parametrize("name", ["yolo", "coco"])
@pytest.mark.parametrize("footage_type", ["video", "directory"])
def test_exported_training_set_pairs_with_original_footage(name, footage_type, clip_path, tmp_path):
    footage = (
        clip_path
        if footage_type == "video"
        else write_images(tmp_path / "clip", "a.jpg b.jpg c.jpg")
    )
    other = write_images(tmp_path / "other", "a.jpg b.jpg")
    for source, frames in (footage, [0, 2]), (other, [0, 1]):
        video = pair_with_footage(build_labels(*frames, name=source.stem), source)
        formats.write("coco-video", video, tmp_path / "results" / source.stem)
    export(tmp_path / "results", name, tmp_path / "set")
    found = detect.read_footage_labels(tmp_path / "set", footage).frames
    assert {f.index: list(f.masks.values()) for f in found} == {0: [MASK], 2: [MASK]}


def test_sparse_masks_pair_with_sparse_image_directory(tmp_path):
    formats.write("davis", build_labels(0, 5, 10), tmp_path)
    frames = write_images(tmp_path / "frames", "00000.jpg 00005.jpg 00010.jpg")
    (video,) = datasets.load(str(tmp_path / "davis"), frames, "train").videos
    assert [p.name for p in open_annotated_source(video).pictures()] == [
        "00000.jpg",
        "00005.jpg",
        "00010.jpg",
    ]


@pytest.mark.parametrize(
    ("video_name", "file_names", "expected"),
    [
        ("Clip", ["clip.mp4", "other.mp4"], "clip.mp4"),
        ("0a1b2c3d-clip", ["clip.mp4"], "clip.mp4"),
        ("0a1b2c3d-clip", ["clip.mp4", "0a1b2c3d-clip.mp4"], "0a1b2c3d-clip.mp4"),
        ("clip.mp4", ["clip.mov", "clip.mp4"], "clip.mp4"),
        ("clip", ["clip.txt", "clip2.mp4"], None),
    ],
)
def test_video_file_is_found_by_exact_then_normalized_name(
    video_name, file_names, expected, tmp_path
):
    for file_name in file_names:
        (tmp_path / file_name).touch()
    file = find_video_files([video_name], tmp_path).get(video_name)
    assert (file and file.name) == expected


def test_two_video_files_with_one_stem_are_rejected(tmp_path):
    for file_name in "clip.mov", "clip.mp4":
        (tmp_path / file_name).touch()
    with pytest.raises(CarqError, match=r"clip could be clip\.mov or clip\.mp4"):
        find_video_files(["clip"], tmp_path)
