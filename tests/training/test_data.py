"""Splitting a dataset into training and held-back data, and early stopping."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from training_helpers import make_box_array, make_tiny_recipe, write_video_dataset

from carq_cli import datasets, formats
from carq_cli.annotations import Box, Category, Frame, Track, Video
from carq_cli.errors import CarqError
from carq_cli.formats.export import export
from carq_cli.mask import Mask
from carq_cli.training.data.augmentation import IGNORE_ID
from carq_cli.training.data.splits import load_splits, split_held_back
from carq_cli.training.log import TrainingLog
from carq_cli.training.loop import run_training

CATEGORIES = [Category(1, "common"), Category(2, "rare")]


def build_dataset(*videos):
    """Each video is a string with the class of each frame's one object."""
    tracks, mask = {1: Track(1, 1), 2: Track(2, 2)}, Mask.from_array(make_box_array(0, 0, 4, 4))
    built_videos = [
        Video(
            str(v), 64, 32, CATEGORIES, tracks, [Frame(t, {int(k): mask}) for t, k in enumerate(x)]
        )
        for v, x in enumerate(videos)
    ]
    return datasets.Dataset("made", "vis", "ap", CATEGORIES, built_videos)


def get_frame_keys(dataset):
    return (
        {(video.name, f.index) for video in dataset.videos for f in video.frames}
        if dataset
        else set()
    )


@pytest.mark.parametrize(
    ("videos", "held"),
    [
        (["111111"], {("0", 5)}),
        (["1111111111", "11111"], {("0", 8), ("0", 9), ("1", 4)}),
        (["1111"], set()),
        (["111112"], set()),
    ],
)
def test_video_ends_are_held_back_except_the_last_example_of_a_class(videos, held):
    dataset = build_dataset(*videos)
    training, held_back = split_held_back(dataset, 0.2)
    assert (
        get_frame_keys(held_back) == held
        and get_frame_keys(training) == get_frame_keys(dataset) - held
    )


@pytest.mark.parametrize("rare", range(10))
def test_many_videos_are_held_back_whole(rare):
    training, held_back = split_held_back(
        build_dataset(*("12" if v == rare else "11" for v in range(10))), 0.2
    )
    names = {video.name for video in held_back.videos}
    assert len(names) == 2 and not names & {str(rare), *(video.name for video in training.videos)}


def write_transformed_dataset(directory, transform):
    [video] = datasets.load(str(write_video_dataset(directory, 10))).videos
    formats.write(
        "coco-video", replace(video, frames=[*map(transform, video.frames)]), directory / "new"
    )
    return {"dataset": str(directory / "new"), "root": str(directory)}


@pytest.mark.parametrize("name", ["coco", "yolo"])
def test_exported_set_keeps_its_split_and_drops_unlabelled_frames(tmp_path, name):
    odd = write_transformed_dataset(
        tmp_path, lambda f: f if f.index % 2 else replace(f, masks={}, labelled=False)
    )
    export([tmp_path / "new"], name, tmp_path / "set", footage=tmp_path, val=0.4)
    validation = datasets.load(str(tmp_path / "set"), split="val")
    for source, held in (
        ({"dataset": str(tmp_path / "set")}, len(get_frame_keys(validation))),
        (odd, 1),
    ):
        splits = load_splits(make_tiny_recipe(**source), tmp_path / "cache")
        assert sum(splits.held_back.frame_counts) == held
        for corpus in splits.corpus, splits.held_back:
            for video, length in enumerate(corpus.frame_counts):
                assert all(x.max() > 0 for x in corpus.read_clip(video, range(length)).id_maps)


def test_object_with_only_a_box_is_ignored(tmp_path):
    def replace_mask_with_box(frame):
        masks = {id: mask for id, mask in frame.masks.items() if id != 2}
        return replace(frame, masks=masks, boxes={2: Box(40, 12, 50, 22)})

    splits = load_splits(
        make_tiny_recipe(**write_transformed_dataset(tmp_path / "a", replace_mask_with_box)),
        tmp_path / "cache",
    )
    assert (splits.corpus.read_clip(0, [0]).id_maps[0][12:22, 40:50] == IGNORE_ID).all()
    only = write_transformed_dataset(
        tmp_path / "b", lambda frame: replace(replace_mask_with_box(frame), masks={})
    )
    with pytest.raises(CarqError, match="--labels"):
        load_splits(make_tiny_recipe(**only), tmp_path / "cache")


def test_early_stopping_keeps_the_best_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingLog, "write_plot", lambda self: None)
    losses = iter([5, 4, 3, 3, 6])
    forward = "carq_cli.training.trainer.Trainer._compute_losses"
    fields = {
        "dataset": str(write_video_dataset(tmp_path)),
        "check_every": 2,
        "sampling": {"views": 1},
    }
    run_training(make_tiny_recipe(**fields, steps=4, patience=0), tmp_path / "four", "cpu")

    def return_scripted_losses(self, samples):
        return (
            self.objective(samples)
            if self.objective.training
            else {"x": torch.tensor(next(losses))}
        )

    monkeypatch.setattr(forward, return_scripted_losses)
    for _ in range(2):  # The second finds nothing left to do.
        last = run_training(
            make_tiny_recipe(**fields, steps=50, patience=2), tmp_path / "run", "cpu"
        )
        assert (last["step"], last["kept"], last["held_back"]) == (8, 4, 6)
    best, four = (load_file(tmp_path / x / "model.safetensors") for x in ("run", "four"))
    torch.testing.assert_close(best, four, atol=0, rtol=0)
