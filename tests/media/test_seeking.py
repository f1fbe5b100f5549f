import random
import tracemalloc

import numpy as np
import pytest
from media_helpers import create_test_video
from PIL import Image

from carq_cli.errors import CarqError
from carq_cli.media import frames, random_access, video
from carq_cli.media.frames import open_source, read_frames_backward
from carq_cli.media.random_access import RandomAccessReader

FRAME_COUNT = 200
SEEKABLE_CASES = [
    ("closed.mp4", "-g 12"),
    ("open.mkv", "-g 12 -x264-params open-gop=1"),
    ("fragments.mp4", "-g 12 -movflags frag_keyframe+empty_moov"),
    ("variable.mp4", "-g 12 -vf setpts=N+floor(N/7)*3 -vsync passthrough"),
    ("twice stamped.mkv", "-g 12 -bf 0 -vf setpts=N-gt(N\\,30) -vsync passthrough"),
    ("mpeg4.mp4", "-c:v mpeg4"),
    ("vp8.webm", "-c:v libvpx -g 12 -deadline realtime"),
    ("old.avi", "-c:v msmpeg4"),
    ("b-frames.avi", "-bf 2"),
    ("h264.avi", "-c:v libx264 -g 12"),
    ("webcam.avi", "-c:v mjpeg"),
    ("a.ts", "-c:v libx264 -g 12"),
    ("a.flv", ""),
    ("raw.h264", "-g 12"),
]
SLOW_SEEK_CASES = [
    ("refresh.mp4", "-g 12 -x264-params intra-refresh=1"),
    ("a.gif", ""),
    ("a.mpg", "-bf 2"),
]


def serialize_frame(decoded_frame):
    return decoded_frame.index, decoded_frame.time, decoded_frame.pixels.tobytes()


@pytest.fixture
def decode_log(monkeypatch):
    frames, decode = [], video.decode_packets
    monkeypatch.setattr(
        video, "decode_packets", lambda *a: (frames.append(1) or f for f in decode(*a))
    )
    return frames


@pytest.mark.parametrize(("name", "options"), SEEKABLE_CASES + SLOW_SEEK_CASES)
def test_reading_in_any_order_matches_a_sequential_read(
    tmp_path, monkeypatch, decode_log, name, options
):
    monkeypatch.setattr(frames, "MAX_BLOCK_BYTES", 10 * 96 * 64 * 3)
    monkeypatch.setattr(random_access, "MAX_CACHE_BYTES", 20 * 96 * 64 * 3)
    path = create_test_video(tmp_path / name, options, FRAME_COUNT)
    is_seekable = (name, options) in SEEKABLE_CASES
    expected = [serialize_frame(decoded_frame) for decoded_frame in open_source(path).pictures()]
    decode_log.clear()
    source = open_source(path)
    assert [
        serialize_frame(p) for p in read_frames_backward(source, range(FRAME_COUNT))
    ] == expected[::-1]
    # Decoding each block from the start would cost 10 times.
    assert len(decode_log) < 4 * FRAME_COUNT or not is_seekable
    assert source.incomplete is None

    decode_log.clear()
    reader = RandomAccessReader(path)
    assert reader.frame_count == FRAME_COUNT
    for index in [*random.Random(0).sample(range(FRAME_COUNT), 12), *range(60, 30, -1), 31, 199, 0]:
        assert serialize_frame(reader.read_frame(index, expected[index][1])) == expected[index]
    assert len(decode_log) < 2.2 * FRAME_COUNT or not is_seekable
    with pytest.raises(CarqError, match="has no frame 200"):
        reader.read_frame(FRAME_COUNT)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.ts"])
def test_first_seek_decodes_few_frames_and_packets_are_scanned_once(
    tmp_path, monkeypatch, decode_log, name
):
    reader = RandomAccessReader(create_test_video(tmp_path / name, "-g 12", FRAME_COUNT))
    for index in 190, 50, 120:
        assert reader.read_frame(index).time == pytest.approx(index / 25)
        monkeypatch.delattr(video, "scan_packets", raising=False)
    assert len(decode_log) < 40


def test_concatenated_recordings_with_repeated_timestamps_are_seekable(tmp_path):
    parts = [
        create_test_video(tmp_path / f"{n}.ts", f"-c:v libx264 -g 12 -vf hue=h={n}", 60)
        for n in (0, 90)
    ]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    expected = [serialize_frame(decoded_frame) for decoded_frame in open_source(path).pictures()]
    assert [
        serialize_frame(p) for p in read_frames_backward(open_source(path), range(120))
    ] == expected[::-1]
    reader = RandomAccessReader(path)
    assert [serialize_frame(reader.read_frame(i)) for i in (30, 110, 80)] == [
        expected[i] for i in (30, 110, 80)
    ]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_zeroed_bytes_do_not_shift_later_frame_indices(tmp_path, name):
    path = create_test_video(tmp_path / name, "-c:v libx264 -g 12 -movflags faststart", 120)
    offset = len(data := path.read_bytes()) * 2 // 5
    path.write_bytes(data[:offset] + bytes(3000) + data[offset + 3000 :])
    last = list(open_source(path).pictures())[-40:]
    reader, indices = RandomAccessReader(path), [decoded_frame.index for decoded_frame in last]
    for decoded_frame, reread in zip(
        last[::-1], read_frames_backward(open_source(path), indices), strict=True
    ):
        assert np.array_equal(reread.pixels, decoded_frame.pixels)
        assert np.array_equal(
            reader.read_frame(decoded_frame.index, decoded_frame.time).pixels, decoded_frame.pixels
        )


def test_resumed_read_keeps_its_stride_phase(tmp_path):
    source = open_source(create_test_video(tmp_path / "a.mp4", "-g 12", FRAME_COUNT))
    assert [p.index for p in source.pictures(1.01, 7, 7, after=150)] == [152, 159, 166, 173]
    assert [p.index for p in source.pictures(6.01, 7, 7, after=3)] == [151, 158, 165, 172]


def test_reading_backward_holds_one_block_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "MAX_BLOCK_BYTES", 10 * 96 * 64 * 3)
    for index in range(100):
        Image.new("RGB", (96, 64), (index, 0, 0)).save(tmp_path / f"{index}.bmp")
    (tmp_path / "96.bmp").write_bytes(b"")
    source = open_source(tmp_path)
    tracemalloc.start()
    red_levels = [
        int(decoded_frame.pixels[0, 0, 0])
        for decoded_frame in read_frames_backward(source, range(0, 120, 2))
    ]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert red_levels == [98, *range(94, -1, -2)]
    assert peak < 2.5 * frames.MAX_BLOCK_BYTES
    assert RandomAccessReader(tmp_path).read_frame(7).name == "7.bmp"
