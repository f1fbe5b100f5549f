import struct
import zlib
from dataclasses import replace

import cv2
import numpy as np
import pytest
from media_helpers import compute_mean_difference, create_test_video, run_ffmpeg
from PIL import ExifTags, Image

from carq_cli.annotations import Frame, Video
from carq_cli.errors import CarqError
from carq_cli.media.frames import open_annotated_source, open_source
from carq_cli.media.images import read_image


def save_gray_image(path, gray_level=0, size=(8, 6)):
    Image.new("RGB", size, (gray_level,) * 3).save(path, "PNG")


def test_directory_is_read_in_natural_order_without_other_files(tmp_path):
    names = ["f1.JPG", "F2.png", "f10.Jpeg", "f100.png"]
    for name in names:
        save_gray_image(tmp_path / name)
    for unrelated_name in ["._f1.JPG", "Thumbs.db", "notes.txt"]:
        (tmp_path / unrelated_name).write_text("stray")
    source = open_source(tmp_path)
    assert [(p.index, p.name, p.time) for p in source.pictures()] == [
        (index, name, None) for index, name in enumerate(names)
    ]
    assert source.incomplete is None
    assert [p.index for p in source.pictures(1 / 25, 3 / 25)] == [1, 2]


def test_unreadable_frame_is_skipped_and_reported(tmp_path):
    for index in range(3):
        save_gray_image(tmp_path / f"{index}.png")
    (tmp_path / "0.png").write_bytes(b"")
    source = open_source(tmp_path)
    assert [p.index for p in source.pictures()] == [1, 2]
    assert "0.png" in source.incomplete


def test_frames_of_different_sizes_are_rejected(tmp_path):
    save_gray_image(tmp_path / "a.png")
    save_gray_image(tmp_path / "b.png", size=(6, 8))
    with pytest.raises(CarqError, match=r"a\.png is 8×6 and b\.png is 6×8"):
        open_source(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_orientation(tmp_path, suffix, orientation, rotation_count):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif)
    source = open_source(tmp_path / f"a.{suffix}")
    (decoded_frame,) = source.pictures()
    assert np.array_equal(decoded_frame.pixels > 127, np.rot90(stored, rotation_count) > 127)
    assert decoded_frame.pixels.shape == (source.height, source.width, 3)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (np.uint8([100]), [100, 100, 100]),
        (np.uint16([100 * 257]), [100, 100, 100]),
        (np.uint16([10, 20, 130]) * 257, [130, 20, 10]),
        (np.uint8([10, 20, 30, 255]), [30, 20, 10]),
        (np.uint8([10, 20, 30, 0]), [255, 255, 255]),
    ],
)
def test_gray_16_bit_and_alpha_are_converted_to_rgb(tmp_path, stored, expected):
    cv2.imwrite(str(tmp_path / "a.png"), np.tile(stored, (2, 2, 1)))
    assert read_image(tmp_path / "a.png").tolist() == [[expected] * 2] * 2


GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("8 in 16.png", GRAY.astype(np.uint16)),
        ("10.png", GRAY * np.uint16(4)),
        ("12.tif", GRAY * np.uint16(16)),
        ("14.pgm", GRAY * np.uint16(64)),
        ("16.png", GRAY * np.uint16(257)),
        ("12 color.png", np.dstack([GRAY * np.uint16(16)] * 3)),
        ("12 color.tif", np.dstack([GRAY * np.uint16(16)] * 3)),
        ("thermal.png", GRAY + np.uint16(29000)),
        ("signed.tif", GRAY * np.int16(8) - 1024),
        ("unit.tif", GRAY / np.float32(255)),
        ("float.tif", GRAY.astype(np.float32)),
        ("gaps.tif", np.where(GRAY, GRAY / np.float32(255), np.float32("nan"))),
    ],
)
def test_high_bit_depth_is_scaled_to_8_bits(tmp_path, name, stored):
    cv2.imwrite(str(tmp_path / name), stored)
    assert np.array_equal(read_image(tmp_path / name), np.dstack([GRAY] * 3))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_high_bit_depth_image_is_rotated_by_its_exif_tag(tmp_path, channel_count):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = np.dstack([GRAY[:, :8] * np.uint16(16)] * channel_count)
    metadata = [cv2.IMAGE_METADATA_EXIF], [np.frombuffer(exif.tobytes()[6:], np.uint8)]
    cv2.imwriteWithMetadata(str(tmp_path / "a.png"), stored, *metadata)
    assert np.array_equal(read_image(tmp_path / "a.png")[..., 0], np.rot90(GRAY[:, :8], -1))


def test_12_bits_in_a_16_bit_video(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), GRAY * np.uint16(16))
    run_ffmpeg("-i", tmp_path / "a.png", "-c:v", "ffv1", tmp_path / "a.mkv")
    (decoded_frame,) = open_source(tmp_path / "a.mkv").pictures()
    assert compute_mean_difference(decoded_frame.pixels[..., 0], GRAY) < 1


@pytest.mark.parametrize(
    ("suffix", "times"),
    [("tif", [None] * 3), ("webp", [0, 0.1, 0.4]), ("avif", [0, 0.1, 0.4]), ("png", [0, 0.1, 0.4])],
)
def test_an_image_of_several_frames_is_a_video(tmp_path, suffix, times):
    first, *rest = (Image.new("RGB", (32, 16), (gray_level,) * 3) for gray_level in (0, 100, 200))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=[100, 300, 50])
    source = open_source(tmp_path / f"a.{suffix}")
    decoded_frames = list(source.pictures())
    assert [(p.index, p.time) for p in decoded_frames] == list(enumerate(times))
    assert [p.pixels.mean() for p in decoded_frames] == pytest.approx([0, 100, 200], abs=3)
    assert [p.index for p in source.pictures(stride=2, after=0)] == [2]
    assert source.incomplete is None


def test_tiff_thumbnail_is_not_a_frame(tmp_path):
    thumbnail = Image.new("RGB", (8, 4))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.new("RGB", (32, 16)).save(tmp_path / "a.tif", save_all=True, append_images=[thumbnail])
    assert open_source(tmp_path / "a.tif").count_frames() == 1


def test_truncated_tiff_stack_keeps_its_first_pages(tmp_path):
    first, *rest = [Image.new("RGB", (32, 16))] * 4
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest)
    path.write_bytes(path.read_bytes()[:4000])
    source = open_source(path)
    assert [p.index for p in source.pictures()] == [0, 1]
    assert "cut short" in source.incomplete


@pytest.mark.parametrize("side", [9000, 60000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side):
    save_gray_image(tmp_path / "a.png")
    data = bytearray((tmp_path / "a.png").read_bytes())
    struct.pack_into(">2I", data, 16, side, side)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(CarqError, match="limit of 8192×8192"):
        open_source(tmp_path / "a.png")


def test_annotated_source_finds_frames_by_name(tmp_path):
    save_gray_image(tmp_path / "a.png", 1)
    save_gray_image(tmp_path / "b.png", 2)
    video = Video("v", 8, 6, [], {}, [Frame(7, {}, name="b.png")], tmp_path)
    assert [(p.index, p.pixels.max()) for p in open_annotated_source(video).pictures()] == [(7, 2)]
    with pytest.raises(CarqError, match=r"c\.png: No such file"):
        list(open_annotated_source(replace(video, frames=[Frame(0, {}, name="c.png")])).pictures())
    with pytest.raises(CarqError, match="is 8×6, but its annotations are for 9×6"):
        list(open_annotated_source(replace(video, width=9)).pictures())


def test_annotated_source_finds_frames_by_index(tmp_path):
    path = create_test_video(tmp_path / "a.mp4")
    all_pixels = np.array([p.pixels for p in open_source(path).pictures()])
    video = Video("v", 96, 64, [], {}, [Frame(index, {}) for index in (2, 7, 3)], path)
    assert np.array_equal(
        [p.pixels for p in open_annotated_source(video).pictures()], all_pixels[[2, 7, 3]]
    )
    with pytest.raises(CarqError, match="has no frame 10"):
        list(open_annotated_source(replace(video, frames=[Frame(10, {})])).pictures())
