"""`carq export --to redacted` and `--to matte`, checked with FFmpeg's programs."""

import json
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from formats_helpers import make_rectangle_mask
from media_helpers import (
    compute_mean_difference,
    create_test_video,
    decode_with_ffmpeg,
    probe_frame_times,
    run_ffmpeg,
)
from PIL import ExifTags, Image

import carq_cli
from carq_cli import editing, formats
from carq_cli.annotations import Box, Category, Frame, Point, Track, Video
from carq_cli.editing.commands import SetMask
from carq_cli.errors import CarqError, UsageError
from carq_cli.media.frames import open_source

WIDTH, HEIGHT = 160, 96
CATEGORIES = [Category(1, "person"), Category(2, "car"), Category(3, "dog")]
PERSON, CAR = (20, 20, 24, 40), (120, 60, 24, 20)
TEXTURE = np.random.default_rng(0).choice(np.uint8([30, 225]), (HEIGHT // 2, WIDTH // 2, 1))
TEXTURE = TEXTURE.repeat(2, 0).repeat(2, 1).repeat(3, 2)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_textured_video(frame_count):
    """Write `frame_count` frames of `TEXTURE` at 10 frames per second."""
    Image.fromarray(TEXTURE).save("texture.png")
    run_ffmpeg(*f"-loop 1 -r 10 -i texture.png -frames:v {frame_count} -c:v ffv1 clip.mkv".split())
    return Path("clip.mkv")


def write_result(footage, get_boxes=lambda index: {1: PERSON, 2: CAR}, indices=None, **settings):
    """Write out/<name>, whose masks are `get_boxes(frame index)`: xywh by track and class id."""
    source = open_source(footage)
    size = source.height, source.width
    frames = [
        Frame(
            p.index,
            {id: make_rectangle_mask(*box, size) for id, box in get_boxes(p.index).items()},
            p.time,
            p.name,
        )
        for p in source.pictures()
        if indices is None or p.index in indices
    ]
    tracks = {id: Track(id, id, 0.5) for frame in frames for id in frame.masks}
    video = Video(
        source.name, *size[::-1], CATEGORIES, tracks, frames, footage, {"settings": settings}
    )
    return formats.write("coco-video", video, Path("out", source.name))[0].parent


def redact_frames(source, **options):
    path = carq_cli.export(source, "redacted", "blurred.mp4", **options)
    return decode_with_ffmpeg(path, WIDTH, HEIGHT)


def measure_detail(image, box=(0, 0, WIDTH, HEIGHT)):
    """Return the fraction of neighboring pixel pairs in `box` that differ as in `TEXTURE`."""
    left, top, width, height = box
    window = np.s_[top : top + height, left : left + width, 0]
    actual, original = (abs(np.diff(x[window].astype(int))) > 60 for x in (image, TEXTURE))
    return actual.sum() / original.sum()


def probe_file(path):
    command = "ffprobe -v quiet -of json -show_streams -show_format -show_chapters"
    return json.loads(subprocess.check_output([*command.split(), path]))


def decode_audio(path, stream=0):
    """Return 8,000 mono samples per second from the start of the file."""
    options = f"-map 0:a:{stream} -af aresample=8000:async=1:first_pts=0:min_hard_comp=0.001 -ac 1"
    return np.frombuffer(run_ffmpeg("-i", path, *options.split(), "-f", "f32le", "-"), np.float32)


@pytest.mark.parametrize("box", [(30, 30, 1, 1), (0, 0, 4, 4), PERSON, (0, 0, 96, 96)])
def test_only_the_chosen_class_is_blurred_with_a_margin(box):
    result = write_result(create_textured_video(2), lambda index: {1: box, 2: CAR})
    left, top, width, height = box
    for image in redact_frames(result, classes="people"):
        assert (
            measure_detail(image, (max(left - 3, 0), max(top - 3, 0), width + 6, height + 3)) == 0
        )
        assert measure_detail(image, CAR) == 1


def test_the_blur_of_a_large_object_hides_its_large_features():
    stripes = np.tile(np.repeat(np.uint8([0, 255]), 50), (1000, 10))
    Image.fromarray(stripes).save("stripes.png")
    result = write_result(Path("stripes.png"), lambda index: {1: (0, 0, 1000, 1000)})
    assert np.ptp(Image.open(carq_cli.export(result, "redacted"))) < 255 / 3


def test_an_object_is_blurred_before_its_detection_in_a_gap_and_after_it_is_lost():
    def get_box(index):
        return 4 * index, 10, 16, 24

    detected = {*range(6, 12), *range(26, 30)}
    result = write_result(
        create_textured_video(45), lambda i: {1: get_box(i)} if i in detected else {}
    )
    images = redact_frames(result)
    assert [measure_detail(images[index], get_box(index)) for index in range(36)] == [0] * 36
    assert all(measure_detail(image, (0, 60, WIDTH, 36)) == 1 for image in images)
    assert measure_detail(images[44]) > 0.99


def test_a_part_that_one_mask_misses_is_blurred():
    result = write_result(
        create_textured_video(3), lambda index: {1: (20, 50, 24, 10) if index == 1 else PERSON}
    )
    assert measure_detail(redact_frames(result)[1], PERSON) == 0


def test_frames_that_were_not_annotated_are_blurred_whole():
    warnings = []
    result = write_result(create_textured_video(8), indices=[2, 4, 5])
    (video,) = formats.read(result)
    frames = [*video.frames[:2], Frame(5, {}, 0.5, labelled=False)]
    formats.write("coco-video", replace(video, frames=frames), result)
    images = redact_frames(result, on_warning=warnings.append)
    assert [measure_detail(image) > 0 for image in images] == [i in (2, 4) for i in range(8)]
    assert "blurred whole (6)" in warnings[-1]


@pytest.mark.parametrize("options", [{"min_score": 0.9}, {"min_length": 9}, {"stride": 2}])
def test_filters_leave_no_object_unblurred(options):
    warnings = []
    images = redact_frames(
        write_result(create_textured_video(2)), on_warning=warnings.append, **options
    )
    assert [measure_detail(image, PERSON) for image in images] == [0, 0]
    assert "has no effect" in warnings[0]


def test_boxes_and_covered_pixels_are_blurred_and_points_are_refused():
    (video,) = formats.read(write_result(create_textured_video(1)))
    covered = {2: video.frames[0].masks[2]}
    frame = Frame(0, {}, boxes={1: Box.from_xywh(*PERSON)}, covered=covered)
    formats.write("coco-video", replace(video, frames=[frame]), Path("boxes"))
    (image,) = redact_frames("boxes")
    assert measure_detail(image, PERSON) == measure_detail(image, CAR) == 0
    frame = replace(frame, boxes={}, points={1: (Point(30, 30),)})
    formats.write("coco-video", replace(video, frames=[frame]), Path("points"))
    with pytest.raises(CarqError, match="track 1 has only points in frame 0"):
        carq_cli.export("points", "redacted", "refused")
    assert not Path("refused").exists()


@pytest.mark.parametrize("to", formats.FOOTAGE_COPY_FORMATS)
@pytest.mark.parametrize("classes", ["persn", "dog", ("person", "dog")])
def test_a_class_without_objects_is_an_error(to, classes):
    with pytest.raises(UsageError, match=r"'(persn|dog)'.*it holds person, car"):
        carq_cli.export(write_result(create_textured_video(1)), to, classes=classes)
    assert not Path("carq-export").exists()


def test_a_video_that_was_not_searched_for_the_class_is_refused():
    write_result(create_textured_video(1))
    other = create_test_video(Path("other.mp4"), frames=1, size="160x96")
    write_result(other, lambda index: {2: CAR}, classes=["car"])
    with pytest.raises(UsageError, match="other: was not annotated for the class 'person'"):
        carq_cli.export("out", "redacted", classes="person")
    write_result(other, lambda index: {2: CAR}, classes=["car", "people"])
    directory = carq_cli.export("out", "redacted", classes="person")
    assert sorted(file.name for file in directory.glob("[!.]*")) == ["clip.mp4", "other.mp4"]


def test_the_footage_is_never_replaced():
    footage = create_test_video(Path("clip.mp4"), frames=1, size="160x96")
    content = footage.read_bytes()
    with pytest.raises(CarqError, match="the export is made from it"):
        carq_cli.export(write_result(footage), "redacted", footage, overwrite=True)
    assert footage.read_bytes() == content
    with pytest.raises(UsageError, match=r"a directory or a \.mov file"):
        carq_cli.export("out", "matte", "objects.mp4")


def test_annotations_beyond_the_footage_leave_no_output():
    (video,) = formats.read(write_result(create_textured_video(2)))
    frames = [*video.frames, Frame(5, {}, 0.5)]
    formats.write("coco-video", replace(video, frames=frames), Path("long"))
    with pytest.raises(CarqError, match="has no frame 5"):
        carq_cli.export("long", "redacted", "refused")
    assert not Path("refused").exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", "-c:a aac -vf setpts=N*N+N -vsync passthrough"),
        ("a.mov", "-c:a pcm_s16le -ac 6 -vf setpts=PTS+0.2/TB -vsync passthrough"),
        ("a.ts", "-c:a aac -c:v libx264"),
        ("a.mkv", "-c:a flac -c:v ffv1 -af asetpts=PTS+0.1/TB"),
    ],
)
def test_sound_and_frame_times_are_kept(name, options):
    inputs = "-f lavfi -i testsrc2=160x96:d=0.4 -f lavfi -i sine=500:d=0.5,adelay=200"
    run_ffmpeg(*inputs.split(), *["-map", "0", "-map", "1", "-map", "1"], *options.split(), name)
    path = carq_cli.export(write_result(Path(name)), "redacted")
    assert probe_frame_times(path) == pytest.approx(probe_frame_times(name), abs=1e-5)

    def measure_sound_delay(file):
        """Return the seconds from the first frame to the tone in the second audio stream."""
        info = probe_file(file)
        video_start = float(info["streams"][0]["start_time"]) - float(info["format"]["start_time"])
        is_loud = abs(decode_audio(file, 1)) > 0.03
        assert np.ptp(np.flatnonzero(is_loud)) / 8000 == pytest.approx(0.5, abs=0.01)
        return is_loud.argmax() / 8000 - video_start

    assert measure_sound_delay(path) == pytest.approx(measure_sound_delay(name), abs=0.003)


TONE_INPUTS = "-f lavfi -i testsrc2=160x96:d=0.6:r=5 -f lavfi -i sine=500:d=0.6"


def measure_tone_seconds(path):
    """Return for how long the first audio stream has a tone of 500 Hz, in steps of 0.05."""
    samples = decode_audio(path)
    spectra = abs(np.fft.rfft(samples[: len(samples) // 400 * 400].reshape(-1, 400)))
    return np.sum((spectra.argmax(1) == 25) & (spectra.max(1) > 1)) * 0.05


@pytest.mark.parametrize(("codec", "first_rate"), [("mp2", 32000), ("aac", 48000)])
def test_sound_whose_format_changes_midway_is_kept(codec, first_rate):
    parts = [
        run_ffmpeg(*f"{TONE_INPUTS} -c:v libx264 -c:a {codec} {options} -f mpegts -".split())
        for options in (f"-ac 1 -ar {first_rate}", "-ac 2 -ar 48000")
    ]
    Path("joined.ts").write_bytes(b"".join(parts))
    path = carq_cli.export(write_result(Path("joined.ts")), "redacted")
    assert measure_tone_seconds(path) == pytest.approx(1.2, abs=0.15)


def test_sound_that_aac_cannot_store_is_an_error():
    Path("silence.raw").write_bytes(bytes(9 * 2 * 4410))
    inputs = "-f lavfi -i testsrc2=160x96:d=0.1 -f s16le -ac 9 -i silence.raw"
    run_ffmpeg(*f"{inputs} -c:a pcm_s16le a.mkv".split())
    with pytest.raises(CarqError, match=r"a\.mkv: AAC cannot store its 9 audio channels"):
        carq_cli.export(write_result(Path("a.mkv")), "redacted")


def test_damaged_sound_gives_a_warning():
    warnings = []
    run_ffmpeg(*f"{TONE_INPUTS} -c:a flac -bsf:a noise=20 a.mkv".split())
    carq_cli.export(write_result(Path("a.mkv")), "redacted", on_warning=warnings.append)
    assert any("audio packets that are damaged" in warning for warning in warnings)


def test_footage_in_which_nothing_was_drawn_is_blurred_whole():
    frames = save_textured_frames(2)
    for footage in frames, create_textured_video(2), Path("texture.png"):
        editing.start(footage, Path("out"))
    write_result(frames / "0.png")
    directory = carq_cli.export("out", "redacted")
    images = [np.asarray(Image.open(directory / name)) for name in ("texture.png", "frames/1.png")]
    images += list(decode_with_ffmpeg(directory / "clip.mp4", WIDTH, HEIGHT))
    assert [measure_detail(image) for image in images] == [0] * 4


def test_frames_that_a_user_did_not_draw_in_are_blurred_whole():
    directory = editing.start(create_textured_video(2), Path("out"))
    counts = make_rectangle_mask(*PERSON, (HEIGHT, WIDTH)).counts
    with editing.Result(directory) as result:
        result.apply(
            str(command := SetMask(None, 0, counts, "person")),
            partial(command.apply_to, spreader=None),
        )
    drawn, untouched = redact_frames(directory)
    assert measure_detail(drawn, CAR) > 0.3
    assert measure_detail(drawn, PERSON) == measure_detail(untouched) == 0


def test_the_copy_is_upright_and_has_no_metadata_or_other_streams():
    Path("track.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nGPS secret\n")
    with av.open("stored.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=HEIGHT, height=WIDTH)
        stream.set_display_rotation(90)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.rot90(TEXTURE).copy(), "rgb24")))
        container.mux(stream.encode())
    tags = (
        "-metadata location=+48.85+002.29/ -metadata title=secret -metadata:s handler_name=secret"
    )
    inputs = "-i stored.mp4 -f lavfi -i sine=d=0.1 -i track.srt"
    run_ffmpeg(*f"{inputs} -c:v copy -c:s mov_text -timecode 01:00:00:00 {tags} a.mov".split())
    path = carq_cli.export(write_result(Path("a.mov")), "redacted", "b.mov", classes="car")
    for secret in b"secret", b"48.85":
        assert secret in Path("a.mov").read_bytes() and secret not in path.read_bytes()
    video, audio = probe_file(path)["streams"]
    assert (video["width"], video["height"], audio["codec_name"]) == (WIDTH, HEIGHT, "aac")
    actual, expected = (decode_with_ffmpeg(file, WIDTH, HEIGHT)[:, :50] for file in (path, "a.mov"))
    assert compute_mean_difference(actual, expected) < 6


def test_a_photograph_is_upright_and_has_no_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "secret"
    Image.fromarray(np.rot90(TEXTURE)).save("a.jpg", exif=exif, comment="secret", quality=95)
    path = carq_cli.export(write_result(Path("a.jpg")), "redacted", classes="person")
    assert path == Path("carq-export/a/redacted.jpg") and b"secret" not in path.read_bytes()
    image = np.asarray(Image.open(path))
    assert (measure_detail(image, PERSON), measure_detail(image, CAR)) == (0, 1)


def save_textured_frames(count):
    Path("frames").mkdir()
    for index in range(count):
        Image.fromarray(TEXTURE).save(f"frames/{index}.png")
    return Path("frames")


def test_a_directory_keeps_its_file_names_and_unrelated_photographs_share_no_blur():
    result = write_result(save_textured_frames(3), lambda i: {1: PERSON} if i else {}, [0, 1])
    directory = carq_cli.export(result, "redacted", "blurred")
    images = [np.asarray(Image.open(directory / f"{index}.png")) for index in range(3)]
    assert (images[0] == TEXTURE).all() and measure_detail(images[2]) == 0
    assert (measure_detail(images[1], PERSON), measure_detail(images[1], CAR)) == (0, 1)
    with pytest.raises(CarqError, match="the export is made from it"):
        carq_cli.export(result, "redacted", "frames", overwrite=True)


def test_the_photographs_of_a_dataset_go_to_one_directory():
    Path("set/images").mkdir(parents=True)
    Path("set/labels").mkdir()
    Path("set/classes.txt").write_text("face")
    for name in "park", "shop":
        Image.fromarray(TEXTURE).save(f"set/images/{name}.png")
        Path(f"set/labels/{name}.txt").write_text("0 0.2 0.4 0.2 0.5")
    directory = carq_cli.export("set", "redacted")
    for name in "park", "shop":
        image = np.asarray(Image.open(directory / f"{name}.png"))
        assert (measure_detail(image, PERSON), measure_detail(image, CAR)) == (0, 1)


def test_a_matte_is_prores_4444_with_the_masks_as_alpha(carq):
    options = "-c:v ffv1 -vf setpts=N*N+N,scale=159:95,setsar=1 -vsync passthrough"
    footage = create_test_video(Path("clip.mkv"), options, 4, "160x96")
    result = write_result(footage, lambda index: {1: (9 * index, 20, 24, 40), 2: CAR}, [1, 2, 3])
    outcome = carq("export", result, "--to", "matte", "--classes", "person")
    path = outcome.out.strip()
    assert path == "carq-export/clip/matte.mov" and "starts 0.080 s into" in outcome.err
    (stream,) = probe_file(path)["streams"]
    assert (stream["codec_name"], stream["profile"]) == ("prores", "4444")
    assert probe_frame_times(path) == pytest.approx(probe_frame_times(footage)[1:] - 0.08)
    data = run_ffmpeg(
        "-i", path, "-vsync", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgba", "-"
    )
    images = np.frombuffer(data, np.uint8).reshape(3, 95, 159, 4)
    originals = decode_with_ffmpeg(footage, 159, 95)[1:]
    for index, (image, original) in enumerate(zip(images, originals, strict=True), 1):
        expected = make_rectangle_mask(9 * index, 20, 24, 40, (95, 159)).to_array()
        assert (image[..., 3] == expected * 255).all()
        assert compute_mean_difference(image[expected][:, :3], original[expected]) < 4


def test_a_matte_of_images_is_a_png_for_each():
    directory = carq_cli.export(write_result(save_textured_frames(2)), "matte", classes="car")
    expected = np.dstack([TEXTURE, np.full((HEIGHT, WIDTH), 255)])
    expected *= make_rectangle_mask(*CAR, (HEIGHT, WIDTH)).to_array()[..., None]
    for index in range(2):
        assert (np.asarray(Image.open(directory / f"{index}.png")) == expected).all()
