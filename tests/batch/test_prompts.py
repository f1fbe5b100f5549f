import json
from pathlib import Path

import pytest
from batch_helpers import read_annotations_json, read_result_files
from footage import generate_moving_frames, write_clip

from carq_cli import batch, formats

DOG_PROMPT = "sitting dog@1:132,20,152,40"
RESULT_DIRECTORY = Path("carq-out/short")


@pytest.fixture
def short_clip(clip):
    return write_clip(Path("short.mp4"), generate_moving_frames(3))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (["--object", "dog@0:500,20"], "160×96"),
        (["--object", "dog@6:50,20"], "ends before frame 6"),
        (["--labels", "missing.json"], "missing.json"),
    ],
)
def test_invalid_prompt_is_rejected_before_loading_or_writing(
    carq, clip, monkeypatch, option, cause
):
    monkeypatch.delattr("carq_cli.stream.annotator.Annotator")
    run = carq(clip, *option)
    assert run.status == 1 and cause in run.err
    assert not Path("carq-out").exists()


def test_a_batch_with_a_prompt_resumes_and_writes_every_format(short_clip, monkeypatch):
    def interrupt_run(progress):
        if progress.done == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    options = {"objects": (DOG_PROMPT,), "formats": list(formats.WRITERS)}
    with pytest.raises(KeyboardInterrupt):
        batch.segment(short_clip, on_progress=interrupt_run, **options)
    progress_updates, one_frame = [], write_clip(Path("one.mp4"), generate_moving_frames(1))
    failed, done = batch.segment(
        [one_frame, short_clip], on_progress=progress_updates.append, **options
    )
    assert "ends before frame 1" in failed.error and progress_updates[0].done == 2
    assert (done.frames, done.classes) == (3, {"sitting dog": 1})
    assert {writer.output_name for writer in formats.WRITERS.values()} <= set(done.files)
    *lines, last = batch.stream(short_clip, "whole", **options)
    assert read_result_files(RESULT_DIRECTORY) == read_result_files(Path("whole/short"))
    assert sorted(line["frame"] for line in lines if "frame" in line) == [0, 1, 2]
    assert last["ids"] == {"1": 1} and lines[-1]["objects"][0]["class"] == "sitting dog"
    assert batch.segment(short_clip, **options)[0].status == "skipped"
    assert "another --object" in batch.segment(short_clip, objects=("dog@0:140,30",))[0].error


def test_labels_are_compared_by_content(segment, short_clip):
    segment(short_clip, "first", end=0.1)
    labels = read_annotations_json("first/short")
    Path("a.json").write_text(json.dumps(labels))
    options = {"end": 0.1, "preview": False}
    assert batch.segment(short_clip, labels="a.json", **options)[0].status == "done"
    Path("b.json").write_text(json.dumps(labels, indent=2))
    assert batch.segment(short_clip, labels="b.json", **options)[0].status == "skipped"
    del labels["annotations"][0]
    Path("a.json").write_text(json.dumps(labels))
    assert "other --labels" in batch.segment(short_clip, labels="a.json", **options)[0].error
    before = read_result_files(RESULT_DIRECTORY)
    (outcome,) = batch.segment(short_clip, labels=str(RESULT_DIRECTORY), overwrite=True, **options)
    assert "among the results" in outcome.error and read_result_files(RESULT_DIRECTORY) == before
