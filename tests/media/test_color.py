import cv2
import numpy as np
import pytest
from media_helpers import compute_mean_difference, create_test_video, decode_with_ffmpeg, run_ffmpeg
from PIL import Image

from carq_cli.annotations import Frame, Video
from carq_cli.formats.training_set.images import save_images
from carq_cli.media.frames import open_source
from carq_cli.media.random_access import RandomAccessReader
from carq_cli.visualization.preview import write_preview

HDR_TRANSFERS = ["smpte2084", "arib-std-b67"]


def read_frames(path):
    return np.array([decoded_frame.pixels for decoded_frame in open_source(path).pictures()])


def convert_with_ffmpeg(path, filters, shape):
    data = run_ffmpeg("-i", path, "-vf", filters, *["-f", "rawvideo", "-pix_fmt", "rgb24", "-"])
    return np.frombuffer(data, np.uint8).reshape(shape)


def encode_hdr(source, path, transfer, white_luminance):
    """Encode the SDR image `source` with its white at `white_luminance` cd/m²."""
    filters = (
        "format=gbrp,zscale=tin=bt709:pin=bt709:p=bt2020:m=bt2020nc:r=tv"
        f":t={transfer}:npl={white_luminance},format=yuv444p10le"
    )
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc -color_range tv"
    run_ffmpeg("-i", source, "-vf", filters, "-c:v", "ffv1", *tags.split(), path)
    return path


@pytest.mark.parametrize("transfer", HDR_TRANSFERS)
def test_hdr_matches_ffmpegs_tone_mapping(tmp_path, transfer):
    """Grays up to 1000 cd/m², and colors below the knee, where per-channel curves agree."""
    grays = np.tile(np.arange(256, dtype=np.uint8)[:, None], (8, 1, 3))
    colors = np.random.default_rng(0).integers(30, 85, grays.shape, np.uint8)
    Image.fromarray(np.vstack([grays, colors])).save(tmp_path / "sdr.png")
    path = encode_hdr(tmp_path / "sdr.png", tmp_path / "hdr.mkv", transfer, 1000)
    filters = (
        "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,"
        "tonemap=mobius:param=0.4:peak=1000:desat=0,zscale=t=bt709,format=gbrp"
    )
    (pixels,) = read_frames(path)
    expected = convert_with_ffmpeg(path, filters, pixels.shape)
    assert compute_mean_difference(pixels[:8], expected[:8]) < 1.5
    assert compute_mean_difference(pixels[8:], expected[8:]) < 1.5
    # 200, 420, 680 and 1000 cd/m² stay distinct.
    assert np.diff(pixels[0, [130, 178, 217, 255], 1].astype(int)).min() >= 3


@pytest.mark.parametrize(
    ("size", "options", "matrix"),
    [
        ("1280x536", "", "bt709"),
        ("960x720", "", "bt709"),
        ("720x1280", "", "bt709"),
        ("720x576", "", "bt601"),
        ("480x854", "", "bt601"),
        ("1280x720", "-colorspace smpte170m", "bt601"),
    ],
)
def test_an_untagged_matrix_follows_the_frame_size(tmp_path, size, options, matrix):
    path = create_test_video(tmp_path / "a.mp4", f"-preset ultrafast {options}", 1, size)
    (pixels,) = read_frames(path)
    expected = convert_with_ffmpeg(path, f"scale=in_color_matrix={matrix}", pixels.shape)
    assert compute_mean_difference(pixels, expected) < 2


@pytest.mark.parametrize("transfer", [*HDR_TRANSFERS, None])
def test_the_preview_and_exported_images_agree(tmp_path, transfer):
    Image.new("RGB", (1280, 16), (200, 60, 30)).save(image := tmp_path / "sdr.png")
    if transfer:
        path = encode_hdr(image, tmp_path / "a.mkv", transfer, 600)
    else:
        run_ffmpeg("-i", image, "-pix_fmt", "yuv420p", path := tmp_path / "a.mp4")
    video = Video("a", 1280, 16, [], {}, [Frame(0, {}, time=0.0)], path)
    write_preview(video, tmp_path / "preview.mp4")
    save_images(video, [tmp_path / "0.png"])
    exported = np.array(Image.open(tmp_path / "0.png"))
    assert np.array_equal(exported, read_frames(path)[0])
    assert (
        compute_mean_difference(decode_with_ffmpeg(tmp_path / "preview.mp4", 1280, 16)[0], exported)
        < 3
    )


SCENE = np.tile(np.arange(256, dtype=np.uint16), (32, 1))


def write_deep_source(directory, layout, frames):
    """Write uint16 `frames` as a directory of PNGs, a TIFF stack or a video."""
    (directory / "frames").mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(str(directory / f"frames/{index}.png"), frame)
    path = directory / layout
    if layout == "stack.tif":
        cv2.imwritemulti(str(path), frames)
    elif layout == "video.mkv":
        run_ffmpeg("-i", directory / "frames/%d.png", "-c:v", "ffv1", "-g", 1, path)
    return path


@pytest.mark.parametrize("layout", ["frames", "stack.tif", "video.mkv"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("scene", "outlier_side"),
    [(SCENE * 16, 1), (SCENE * 16, 12), (SCENE + 29000, 12)],
    ids=["hot pixel", "bright object", "thermal"],
)
def test_an_outlier_changes_no_other_pixel(tmp_path, layout, channel_count, scene, outlier_side):
    frames = [np.dstack([scene] * channel_count) for _ in range(3)]
    frames[1][:outlier_side, :outlier_side] = 65535
    path = write_deep_source(tmp_path, layout, frames)
    pixels = read_frames(path)
    assert np.abs(pixels[:, 12:, :, 0].astype(int) - SCENE[12:]).max() <= 1
    assert pixels[1, 0, 0, 0] == 255
    assert np.array_equal(RandomAccessReader(path).read_frame(1).pixels, pixels[1])


@pytest.mark.parametrize("layout", ["frames", "stack.tif", "video.mkv"])
def test_a_fade_in_keeps_its_brightness(tmp_path, layout):
    gains = [1] * 30 + [4, 8, 16, 16]
    path = write_deep_source(tmp_path, layout, [SCENE * gain for gain in gains])
    means = read_frames(path).mean((1, 2, 3))
    assert means == pytest.approx([127.5 * gain / 16 for gain in gains], abs=1)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_an_exported_frame_has_the_range_of_its_directory(tmp_path, channel_count):
    frames = [np.dstack([SCENE * gain] * channel_count) for gain in (16, 4, 16)]
    path = write_deep_source(tmp_path, "frames", frames)
    video = Video("a", 256, 32, [], {}, [Frame(1, {}, name="1.png")], path)
    save_images(video, [tmp_path / "1.png"])
    assert np.array_equal(np.array(Image.open(tmp_path / "1.png"))[..., 0], SCENE // 4)
