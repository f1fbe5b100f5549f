from dataclasses import replace

import numpy as np
import pytest
from media_helpers import (
    compute_mean_difference,
    create_test_video,
    decode_with_ffmpeg,
    probe_frame_times,
    run_ffprobe,
)

from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask
from carq_cli.media.frames import open_source
from carq_cli.visualization.overlay import draw_masks, generate_color
from carq_cli.visualization.preview import write_preview

CATEGORIES = [Category(1, "vélo"), Category(2, "road", isthing=False)]
TRACKS = {1: Track(1, 1), 2: Track(2, 1), 3: Track(3, 2)}


def create_square_mask(left, top, side, height=240, width=320):
    return Mask.from_crop(np.ones((side, side), bool), left, top, height, width)


def create_video(path, masks, stride=1):
    source = open_source(path)
    frames = [Frame(p.index, masks, p.time, p.name) for p in source.pictures(stride=stride)]
    return Video("v", source.width, source.height, CATEGORIES, TRACKS, frames, path)


def render_masks(masks, categories=CATEGORIES, shape=(240, 320)):
    image = np.zeros((*shape, 3), np.uint8)
    draw_masks(image, masks, Video("v", 320, 240, categories, TRACKS, []))
    return image


def test_preview_is_h264_with_the_source_colors_and_timing(tmp_path):
    options = "-c:v ffv1 -vf setpts=N*N+N,scale=95:63,setsar=1 -vsync passthrough"
    source, preview = create_test_video(tmp_path / "a.mkv", options), tmp_path / "preview.mp4"
    write_preview(create_video(source, {}, stride=2), preview)
    (stream,) = run_ffprobe(preview, "stream=codec_name,pix_fmt,width,height")["streams"]
    assert stream == {"codec_name": "h264", "pix_fmt": "yuv420p", "width": 96, "height": 64}
    assert probe_frame_times(preview) == pytest.approx(probe_frame_times(source)[::2], abs=1e-3)
    uniform_region = np.s_[:, 56:62, 36:44]  # inside one of the color bars
    assert (
        compute_mean_difference(
            decode_with_ffmpeg(preview, 96, 64)[uniform_region],
            decode_with_ffmpeg(source, 95, 63)[::2][uniform_region],
        )
        < 6
    )


def test_a_4k_image_is_scaled_down_with_its_masks(tmp_path):
    image = create_test_video(tmp_path / "a.jpg", "-vf drawbox=c=black:t=fill", 1, "3840x2160")
    write_preview(
        create_video(image, {1: create_square_mask(2000, 1000, 400, 2160, 3840)}),
        tmp_path / "p.mp4",
    )
    assert run_ffprobe(tmp_path / "p.mp4", "stream=width")["streams"] == [{"width": 1920}]
    (frame,) = decode_with_ffmpeg(tmp_path / "p.mp4", 1920, 1080)
    assert (
        compute_mean_difference(frame[510:690, 1010:1190], np.multiply(generate_color(1), 0.45)) < 4
    )
    assert frame[710:].max() < 10


def test_things_are_tinted_and_outlined_and_stuff_is_lighter():
    image = render_masks(
        {
            1: create_square_mask(20, 100, 40),
            2: create_square_mask(100, 100, 40),
            3: create_square_mask(200, 100, 30),
        }
    )
    assert compute_mean_difference(image[120, 40], np.multiply(generate_color(1), 0.45)) < 1
    assert compute_mean_difference(image[120, 120], np.multiply(generate_color(2), 0.45)) < 1
    assert 0 < image[120, 220].max() < image[120, 40].max() < image[120, 20].max()
    assert not image[145:].any()


def test_labels_show_accents_and_stay_inside_the_frame():
    masks = {1: create_square_mask(318, 0, 2)}
    labels = [
        render_masks(masks, [replace(CATEGORIES[0], name=n)]) for n in ("vélo", "vèlo", "velo")
    ]
    assert len({label.tobytes() for label in labels}) == 3
    assert render_masks(masks, shape=(6, 8)).any()


@pytest.mark.parametrize("names", [("行人", "汽车"), ("ねこ", "イヌ"), ("사람", "나무")])
def test_cjk_labels_have_their_own_glyphs(names):
    # A font draws the same box for every character that it lacks.
    masks = {1: create_square_mask(100, 100, 40)}
    first, second = (render_masks(masks, [Category(1, name)]) for name in names)
    assert (first != second).any()


@pytest.mark.parametrize(
    "corners",
    [
        [(100, 100), (100, 76), (100, 124)],  # a column
        [(0, 0), (24, 0), (0, 24)],  # in a corner of the frame
        [(100 + 44 * column, 60 + 24 * row) for row in range(3) for column in range(3)],
    ],
)
def test_labels_cover_no_neighboring_object(corners):
    masks = {id: create_square_mask(*corner, 20) for id, corner in enumerate(corners, 1)}
    video = Video("v", 320, 240, [Category(1, "bicycle")], {id: Track(id, 1) for id in masks}, [])
    image = np.zeros((240, 320, 3), np.uint8)
    draw_masks(image, masks, video)
    for id, (left, top) in enumerate(corners, 1):
        interior = image[top + 2 : top + 18, left + 2 : left + 18]
        has_label = (image == generate_color(id)).all(-1).sum() > 150  # An outline has under 80.
        other_colors = [generate_color(other) for other in masks if other != id]
        assert has_label and not (interior[:, :, None] == other_colors).all(-1).any()


def test_colors_of_nearby_ids_differ():
    colors = np.array([generate_color(id) for id in range(1, 11)])
    distances = np.abs(colors[:, None] - colors).sum(-1)
    assert distances[np.triu_indices(10, 1)].min() > 60
