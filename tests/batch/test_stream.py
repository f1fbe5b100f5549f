import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from threading import Event

import pytest
from batch_helpers import read_annotations_json
from footage import CATEGORIES, generate_moving_frames, write_clip
from media_helpers import create_test_video, run_ffmpeg

from carq_cli import batch, formats
from carq_cli.annotations import Frame
from carq_cli.errors import CarqError
from carq_cli.media.frames import open_source
from carq_cli.segmenters import Step
from carq_cli.stream.json_lines import JsonLineEncoder


@pytest.fixture
def stream(toy_model):
    return lambda *args, **options: batch.stream(*args, model=str(toy_model), **options)


@pytest.fixture
def fifo(tmp_path):
    """A function that writes bytes to a FIFO. It writes `rest` only once `resume` is set."""
    os.mkfifo(path := tmp_path / "camera")

    def write_pipe(data, rest):
        with path.open("wb", buffering=0) as pipe:
            pipe.write(data)
            if rest is not None:
                feed_pipe.timed_out = not feed_pipe.resume.wait(20)
                pipe.write(rest)

    def feed_pipe(data, rest=None):
        pool.submit(write_pipe, data, rest)
        return path

    feed_pipe.resume, feed_pipe.timed_out = Event(), False
    with ThreadPoolExecutor(1) as pool:
        yield feed_pipe
        feed_pipe.resume.set()


def map_to_final_ids(lines):
    *frames, last = lines
    assert "frame" not in last
    return [
        (line["frame"], {last["ids"][str(o["id"])]: o["segmentation"] for o in line["objects"]})
        for line in frames
    ]


def read_written_masks(directory):
    (video,) = formats.read(Path(directory))
    return [(f.index, {id: mask.rle for id, mask in f.masks.items()}) for f in video.frames]


def test_streamed_lines_equal_the_written_results(carq, stream, clip):
    run = carq(clip, "--stream", "--task", "vps")
    lines = list(map(json.loads, run.out.splitlines()))
    assert run.status == 0 and map_to_final_ids(lines) == read_written_masks("carq-out/walk")
    assert {o["class"] for o in lines[0]["objects"]} == {"person", "car", "dog", "wall"}
    assert Path("carq-out/walk/preview.mp4").exists()
    *frames, last = stream(clip, "python", task="vps")
    assert [*frames, last | {"output": "carq-out/walk"}] == lines


def test_resumed_or_finished_file_streams_every_frame(stream, clip, monkeypatch):
    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    first = stream(clip)
    initial_lines = list(islice(first, 3))
    first.close()
    progress_updates = []
    resumed = list(stream(clip, on_progress=progress_updates.append))
    assert progress_updates[0].done == 3 and resumed[:3] == initial_lines
    assert (
        map_to_final_ids(resumed)
        == map_to_final_ids(stream(clip))
        == read_written_masks("carq-out/walk")
    )


def test_revised_frame_uses_the_revised_key():
    lines = JsonLineEncoder(CATEGORIES).encode_step(Step([Frame(2, {}), Frame(3, {})]), {3})
    assert [(line.get("revised"), line.get("frame")) for line in lines] == [(2, None), (None, 3)]


PIPE_FORMAT_OPTIONS = [
    "-c:v libx264 -f matroska",
    "-c:v libx264 -f mpegts",
    "-c:v rawvideo -f nut",
    "-f yuv4mpegpipe",
    "-c:v libx264 -movflags frag_keyframe+empty_moov -f mp4",
    "-c:v mjpeg -f avi",
    "-c:v mjpeg -f mjpeg",
    "-c:v libx264 -f h264",
]


@pytest.mark.parametrize("options", PIPE_FORMAT_OPTIONS)
def test_pipe_and_file_decode_to_the_same_frames(tmp_path, fifo, options):
    audio_options = ["-f", "lavfi", "-i", "sine=d=2"] * (
        "matroska" in options or "mpegts" in options
    )
    data = run_ffmpeg(
        *audio_options,
        "-i",
        create_test_video(tmp_path / "a.mp4", "-vf setsar=2", 50),
        *options.split(),
        "-",
    )
    (tmp_path / "saved").write_bytes(data)
    file, pipe = open_source(tmp_path / "saved"), open_source(fifo(data))
    read = [[(p.index, p.time, p.pixels.tobytes()) for p in s.pictures()] for s in (file, pipe)]
    assert len(read[0]) == 50 and read[0] == read[1]
    assert (pipe.seekable, pipe.incomplete) == (False, None)


@pytest.mark.parametrize("options", PIPE_FORMAT_OPTIONS[:4])
def test_lines_are_emitted_before_the_pipe_closes(stream, clip, fifo, options):
    long_clip = write_clip(Path("long.mp4"), generate_moving_frames(16))
    data = run_ffmpeg("-i", long_clip, "-tune", "zerolatency", *options.split(), "-")
    lines = stream(fifo(data, rest=b""))
    assert [line["frame"] for line in islice(lines, 14)] == list(range(14))
    assert not fifo.timed_out
    fifo.resume.set()
    assert list(lines)[-1]["error"] is None
    assert read_annotations_json("carq-out/camera")["videos"][0]["length"] == 16


def test_each_run_of_a_pipe_gets_a_directory(segment, clip, fifo):
    data = run_ffmpeg("-i", clip, "-c", "copy", "-f", "matroska", "-")
    outcomes = [segment(fifo(data), preview=True, overwrite=n == 2)[0] for n in range(3)]
    assert [outcome.output.name for outcome in outcomes] == ["camera", "camera-2", "camera"]
    assert outcomes[0].files == ["annotations.json"] and "no preview" in outcomes[0].notes[0]
    assert read_written_masks(outcomes[0].output) == read_written_masks(segment(clip)[0].output)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("mp4", "this MP4 has its index at the end"), ("text", "not a video"), ("none", "is empty")],
)
def test_unreadable_pipe_content_is_rejected(stream, clip, fifo, loaded_models, content, cause):
    mp4 = (
        create_test_video(Path("a.mp4"), "-crf 0", 200, "320x240").read_bytes()
        if content == "mp4"
        else b""
    )
    with pytest.raises(CarqError, match=cause):
        next(stream(fifo(b"Not a video.\n" * 200 if content == "text" else mp4)))
    assert not loaded_models and not Path("carq-out").exists()


@pytest.mark.parametrize("stop_method", ["closed stdout", signal.SIGINT])
def test_interrupted_pipe_exits_without_errors_and_keeps_its_frames(clip, toy_model, stop_method):
    data = run_ffmpeg(
        "-i",
        write_clip(Path("long.mp4"), generate_moving_frames(40)),
        "-c",
        "copy",
        "-f",
        "nut",
        "-",
    )
    command = [sys.executable, "-m", "carq_cli", "segment", "-", "--stream", "-q", "--model"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # If the tests run as a shell's background job, the child inherits an ignored SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*command, toy_model], bufsize=0, preexec_fn=restore_sigint, **pipes
    ) as child:
        child.stdin.write(data[: len(data) * 2 // 3])
        assert [json.loads(child.stdout.readline())["frame"] for _ in range(5)] == [0, 1, 2, 3, 4]
        if stop_method == signal.SIGINT:
            child.send_signal(stop_method)
        else:
            child.stdout.close()
            child.stdin.write(data[len(data) * 2 // 3 :])
        status, errors = child.wait(60), child.stderr.read()
    assert (status, errors) == (130 if stop_method == signal.SIGINT else 141, b"")
    (video,) = read_annotations_json("carq-out/stdin")["videos"]
    assert video["length"] >= 5 and "stopped" in video["incomplete"]
