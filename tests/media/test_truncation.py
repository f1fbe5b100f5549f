import pytest
from media_helpers import create_test_video, run_ffmpeg, run_ffprobe

from carq_cli.media.frames import open_source


def read_status(path):
    """Return the number of decoded frames, and whether the video is incomplete."""
    source = open_source(path)
    return len(list(source.pictures())), source.incomplete is not None


def get_packet_offset(path, index):
    return int(run_ffprobe(path, "packet=pos")["packets"][index]["pos"])


@pytest.mark.parametrize(
    ("name", "options", "header_size"),
    [
        ("a.avi", "", 8),
        ("a.wmv", "", 0),
        ("a.ogv", "-g 1", 0),
        ("a.flv", "", 0),
        ("a.mp4", "-bf 0 -movflags faststart", 0),
        ("a.mkv", "", 0),
        ("a.gif", "", 0),
        ("a.apng", "", 0),
        ("a.y4m", "", -100),
        ("a.dv", "-s 720x576", -100),
    ],
)
def test_truncation_between_packets_is_reported(tmp_path, name, options, header_size):
    path = create_test_video(tmp_path / name, options, 12)
    assert read_status(path) == (12, False)
    path.write_bytes(path.read_bytes()[: get_packet_offset(path, 9) - header_size])
    frame_count, is_incomplete = read_status(path)
    assert is_incomplete and 0 < frame_count < 12


@pytest.mark.parametrize("suffix", ["avi", "wmv", "ogv", "flv", "mp4", "mov"])
def test_longer_audio_and_padding_are_not_truncation(tmp_path, suffix):
    inputs = "-f lavfi -i testsrc2=size=96x64:d=0.4 -f lavfi -i sine=d=3"
    run_ffmpeg(*inputs.split(), path := tmp_path / f"a.{suffix}")
    assert read_status(path)[1] is False
    if suffix != "flv":  # whose demuxer reports the padding as a damaged tag
        path.write_bytes(path.read_bytes() + bytes(512))
        assert read_status(path)[1] is False


@pytest.mark.parametrize("container", ["avi", "asf", "ogv", "flv", "gif"])
def test_a_file_written_to_a_pipe_is_complete(tmp_path, container):
    data = run_ffmpeg("-f", "lavfi", "-i", "testsrc2=size=96x64:d=0.4", "-f", container, "-")
    (path := tmp_path / f"a.{container}").write_bytes(data)
    assert read_status(path) == (10, False)


def test_piped_avi_truncated_in_a_chunk_header_is_reported(tmp_path):
    data = run_ffmpeg("-f", "lavfi", "-i", "testsrc2=size=96x64:d=0.4", "-f", "avi", "-")
    (path := tmp_path / "a.avi").write_bytes(data[: data.rindex(b"00dc") + 6])
    assert read_status(path) == (9, True)
