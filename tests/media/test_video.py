import socket
import struct

import numpy as np
import pytest
from media_helpers import (
    compute_mean_difference,
    create_test_video,
    decode_with_ffmpeg,
    probe_frame_times,
    run_ffmpeg,
    run_ffprobe,
)

from carq_cli.errors import CarqError
from carq_cli.media import video
from carq_cli.media.frames import open_source
from carq_cli.media.random_access import RandomAccessReader

X265 = "-c:v libx265 -x265-params log-level=none:keyint=12:pools=none"


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("bt709.mp4", "-vf scale=out_color_matrix=bt709 -colorspace bt709", (96, 64)),
        ("full range.mkv", "-c:v ffv1 -vf scale=out_range=pc -color_range pc", (96, 64)),
        ("vidéo 100%d: 10-bit.mp4", "-pix_fmt yuv420p10le", (96, 64)),
        ("gray.mkv", "-c:v ffv1 -pix_fmt gray", (96, 64)),
        ("odd.webm", "-s 95x63 -vf setsar=1 -aspect 95:63 -deadline realtime", (95, 63)),
        ("wide.mp4", "-vf setsar=2", (192, 64)),
        ("variable.mp4", "-vf setpts=N*N*2 -vsync passthrough", (96, 64)),
        ("no duration.webm", "-live 1 -deadline realtime", (96, 64)),
        ("late.ts", "-c:v libx264 -output_ts_offset 100", (96, 64)),
        ("animation.gif", "", (96, 64)),
        ("animation.png", "-f apng", (96, 64)),
        ("webcam.avi", "-c:v mjpeg", (96, 64)),
        ("latin-1 title.avi", "-c:v mjpeg -metadata title=caf\udce9", (96, 64)),
    ],
)
def test_frames_and_times_match_ffmpeg(tmp_path, name, options, size):
    path = create_test_video(tmp_path / f"made.{name.split('.')[-1]}", options)
    expected, expected_times = decode_with_ffmpeg(path, *size), probe_frame_times(path)
    source = open_source(path.rename(tmp_path / name))
    decoded_frames = list(source.pictures())
    assert (source.width, source.height) == size
    assert [p.index for p in decoded_frames] == list(range(10))
    assert [p.time for p in decoded_frames] == pytest.approx(expected_times, abs=1e-4)
    assert (
        compute_mean_difference([p.pixels for p in decoded_frames], expected) < 6
    )  # chroma is resampled
    assert source.incomplete is None


@pytest.mark.parametrize("name", ["b-frames.avi", "raw.h264"])
def test_frames_without_timestamps_are_evenly_spaced(tmp_path, name):
    source = open_source(create_test_video(tmp_path / name, "-bf 2"))
    assert [p.time for p in source.pictures()] == pytest.approx(np.arange(10) / 25)


@pytest.mark.parametrize("suffix", ["h264", "hevc"])
@pytest.mark.parametrize("rate", [12, 12.5, 15, 50])
def test_a_raw_stream_plays_at_its_own_rate(tmp_path, suffix, rate):
    path = create_test_video(tmp_path / f"a.{suffix}", f"-r {rate} {X265 * (suffix == 'hevc')}", 30)
    assert [p.time for p in open_source(path).pictures()] == pytest.approx(np.arange(30) / rate)


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda x: x.swapaxes(0, 1)),
    ],
)
def test_display_matrix_is_applied(tmp_path, matrix, transform):
    path = create_test_video(tmp_path / "a.mp4", frames=1)
    stored = next(open_source(path).pictures()).pixels
    data, (a, b, c, d) = bytearray(path.read_bytes()), (x << 16 for x in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    source = open_source(path)
    assert np.array_equal(next(source.pictures()).pixels, transform(stored))
    assert (
        compute_mean_difference(
            transform(stored), decode_with_ffmpeg(path, source.width, source.height)[0]
        )
        < 4
    )


@pytest.mark.parametrize(
    ("offsets", "gap"),
    [((500, 0), 0), ((70_000, 0), 0), ((2**33 / 90_000 - 2.2, 100), None), ((0, 500), 499)],
    ids=["reset", "reset after 19 hours", "wrap", "pause"],
)
def test_an_mpeg_clock_that_restarts_or_wraps_adds_no_time(tmp_path, offsets, gap):
    options = "-c:v libx264 -bf 0 -g 10 -output_ts_offset"
    parts = [create_test_video(tmp_path / f"{x}.ts", f"{options} {x}", 25) for x in offsets]
    parts = parts[:1] if gap is None else parts
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    expected = np.arange(25 * len(parts)) / 25
    expected[25:] += gap or 0
    source = open_source(path)
    assert [p.time for p in source.pictures()] == pytest.approx(expected)
    assert source.incomplete is None
    assert RandomAccessReader(path).frame_count == len(expected)
    assert RandomAccessReader(path).read_frame(len(expected) - 1).time == pytest.approx(
        expected[-1]
    )


def test_concatenated_recordings_keep_the_first_size_and_increasing_times(tmp_path):
    parts = [
        create_test_video(tmp_path / f"{s}.ts", "-c:v libx264", 40, s) for s in ("96x64", "192x128")
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    source = open_source(tmp_path / "joined.ts")
    decoded_frames = list(source.pictures())
    assert {p.pixels.shape for p in decoded_frames} == {(64, 96, 3)}
    assert [p.time for p in decoded_frames] == pytest.approx(np.arange(80) / 25)
    assert source.incomplete is None


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_clip_trimmed_without_encoding_is_complete(tmp_path, name):
    original = create_test_video(tmp_path / "whole.mp4", "-g 12 -x264-params open-gop=1", 50)
    run_ffmpeg("-ss", 0.7, "-i", original, "-c", "copy", tmp_path / name)
    source = open_source(tmp_path / name)
    assert [p.index for p in source.pictures()] == list(
        range(len(probe_frame_times(tmp_path / name)))
    )
    assert source.incomplete is None


def test_start_end_and_stride_select_frames(tmp_path):
    source = open_source(create_test_video(tmp_path / "a.mp4", frames=30))
    assert [p.index for p in source.pictures(0.2, 0.8, 5)] == [5, 10, 15]
    assert [p.index for p in source.pictures(0.2, 0.8, 5, after=7)] == [10, 15]
    assert source.count_frames(0.2, 0.8, 5) == 3


@pytest.mark.parametrize(
    ("name", "options", "is_seekable"),
    [
        ("closed.mp4", "-g 12", True),
        ("open.mkv", "-g 12 -x264-params open-gop=1", True),
        ("open hevc.mp4", X265, True),
        ("variable.mp4", "-g 12 -vf setpts=N+floor(N/7)*3 -vsync passthrough", True),
        ("refresh.mp4", "-g 12 -x264-params intra-refresh=1", False),
        ("plain.avi", "-bf 2", False),
    ],
)
def test_seeking_matches_a_sequential_read(tmp_path, monkeypatch, name, options, is_seekable):
    source = open_source(create_test_video(tmp_path / name, options, 100))
    original = [(p.index, p.time, p.pixels.tobytes()) for p in source.pictures()]
    decoded, decode = [], video.decode_packets
    monkeypatch.setattr(
        video, "decode_packets", lambda *a: (decoded.append(f) or f for f in decode(*a))
    )
    for first_index in [*range(20, 40, 3), 80]:
        decoded.clear()
        for remaining in (
            source.pictures(after=first_index - 1),
            source.pictures(start=original[first_index][1]),
        ):
            assert [(p.index, p.time, p.pixels.tobytes()) for p in remaining] == original[
                first_index:
            ]
    assert len(decoded) < 100 or not is_seekable
    assert source.incomplete is None


DAMAGE_CASES = [
    ("a.mp4", "-g 12 -movflags faststart"),
    ("hevc.mp4", f"{X265} -movflags faststart"),
    ("fragments.mp4", "-g 12 -movflags frag_keyframe+empty_moov"),
    ("a.mkv", "-g 12"),
    ("a.webm", "-g 12 -deadline realtime"),
    ("a.avi", ""),
    ("a.flv", ""),
    ("a.ts", "-c:v libx264 -g 12"),
    ("a.gif", ""),
]


@pytest.mark.parametrize(("name", "options"), DAMAGE_CASES)
def test_damaged_video_keeps_intact_frames_and_is_reported(tmp_path, name, options):
    path = create_test_video(tmp_path / name, options, 60)
    data, original = path.read_bytes(), [p.pixels for p in open_source(path).pictures()]
    offset = len(data) * 3 // 5
    damaged_versions = [data[:offset], data[:offset] + bytes(2000) + data[offset + 2000 :]]
    if path.suffix == ".avi":  # Only the header reveals truncation between two packets.
        damaged_versions.append(
            data[: int(run_ffprobe(path, "packet=pos")["packets"][25]["pos"]) - 8]
        )
    for damaged in damaged_versions:
        path.write_bytes(damaged)
        source = open_source(path)
        assert np.array_equal([p.pixels for p in source.pictures()][:15], original[:15])
        assert "damaged or cut short" in source.incomplete


def test_non_video_files_are_rejected_with_their_cause(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("Not a video.\n" * 200)
    (tmp_path / "cut.mp4").write_bytes(create_test_video(tmp_path / "a.mp4").read_bytes()[:2000])
    create_test_video(tmp_path / "photo.heic", "-f mp4 -brand heic", 1)
    cover = create_test_video(tmp_path / "cover.jpg", frames=1)
    song = "-map 0 -map 1 -c:v copy -disposition:v attached_pic"
    run_ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", "-i", cover, *song.split(), tmp_path / "song.m4a")
    for name, cause in [
        ("missing.mp4", "no such file"),
        ("empty.mp4", "the file is empty"),
        ("notes.txt", "not a video"),
        ("cut.mp4", "not a video .* cut short"),
        ("photo.heic", "carq does not read HEIC"),
        ("song.m4a", "has no video, only audio"),
    ]:
        with pytest.raises(CarqError, match=f"{name}: {cause}"):
            open_source(tmp_path / name)


def test_oversized_frame_is_rejected_from_its_header(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n" + bytes(99))
    with pytest.raises(CarqError, match="limit of 8192×8192"):
        open_source(tmp_path / "a.y4m")


def test_playlists_open_no_other_file_or_url(tmp_path):
    create_test_video(tmp_path / "other.ts")
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for name, text in [
            ("list.mp4", "ffconcat version 1.0\nfile other.ts\n"),
            ("local.m3u8", hls.format("other.ts")),
            ("remote.m3u8", hls.format(f"http://127.0.0.1:{server.getsockname()[1]}/a.ts")),
        ]:
            (tmp_path / name).write_text(text)
            with pytest.raises(CarqError, match="not a video"):
                open_source(tmp_path / name)
        with pytest.raises(BlockingIOError):
            server.accept()
