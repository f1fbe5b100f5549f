"""Clip sampling, augmentation and the corpora."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from footage import write_clip
from PIL import Image
from training_helpers import write_panoptic_dataset, write_video_dataset

from carq_cli import datasets
from carq_cli.datasets import synthetic
from carq_cli.errors import CarqError
from carq_cli.media.images import read_image
from carq_cli.training.data.augmentation import IGNORE_ID
from carq_cli.training.data.corpus import DatasetCorpus, SyntheticCorpus
from carq_cli.training.data.sampling import ClipSampler
from carq_cli.training.data.splits import load_splits
from carq_cli.training.recipe import Recipe, SamplingConfig


def build_sampler(path, task="vis", frames=4, **sampling):
    data = load_splits(Recipe(task=task, dataset=str(path), hold_back=0), path.parent / "cache")
    return ClipSampler(data.corpus, SamplingConfig(**sampling), frames, 32, 1, 0)


def test_frames_ascend_within_reach_and_an_epoch_covers_all(tmp_path):
    sampler = build_sampler(write_video_dataset(tmp_path, 12), reach=6, flip=False)
    times = [sampler[index].images[:, 0, 0, 0].tolist() for index in range(12)]
    assert all(t == sorted(set(t)) and t[-1] - t[0] < 6 for t in times)
    assert {t for sample in times for t in sample} == set(range(12))


def test_a_short_video_repeats_its_frames_in_order(tmp_path):
    sample = build_sampler(write_video_dataset(tmp_path, 2), flip=False)[0]
    assert sample.images[:, 0, 0, 0].tolist() == [0, 0, 1, 1]


def test_labels_stay_aligned_under_flip_and_zoom(tmp_path):
    sampler = build_sampler(write_video_dataset(tmp_path), zoom=1.5)
    assert [c.id for c in sampler.corpus.categories] == [0, 7]
    for images, id_maps, labels, _ in map(sampler.__getitem__, range(12)):
        # Red is class 0, green class 1 and blue a crowd.
        channels = {IGNORE_ID: 2} | dict(enumerate(labels.tolist(), 1))
        for segment_id, channel in channels.items():
            assert (images[:, channel][id_maps == segment_id] > 60).all()
            assert (id_maps[images[:, channel] > 240] == segment_id).all()


def test_a_sample_depends_on_its_index_alone(tmp_path):
    path = write_video_dataset(tmp_path)
    first, second = build_sampler(path, zoom=1.5), build_sampler(path, zoom=1.5)
    assert not first[2].images.equal(first[3].images)
    assert first[3].images.equal(second[3].images)


def test_panoptic_stuff_is_one_segment_and_the_rest_void_only_for_vps(tmp_path):
    path, still = write_panoptic_dataset(tmp_path), {"frames": 1, "movers": 0, "flip": False}
    _, (id_maps,), labels, _ = build_sampler(path, "vps", **still)[0]
    assert labels[id_maps[[10, 30, 30], [25, 0, 63]].long() - 1].tolist() == [0, 1, 1]
    assert (len(labels), id_maps[0, 0]) == (2, IGNORE_ID)
    _, (id_maps,), labels, _ = build_sampler(path, "vis", **still)[0]
    assert (labels.tolist(), id_maps.unique().tolist()) == ([0], [0, 1])


def test_still_image_is_animated_with_entering_and_leaving_objects(tmp_path):
    sampler = build_sampler(write_panoptic_dataset(tmp_path), motion=0.4)
    samples = [sampler[index] for index in range(20)]
    assert all(not sample.id_maps[0].equal(sample.id_maps[-1]) for sample in samples)
    red = torch.cat([sample.images[:, 0][sample.id_maps > 0] > 60 for sample in samples])
    assert red.float().mean() > 0.99
    ends = [[set(s.id_maps[t].unique().tolist()) for t in (0, -1)] for s in samples]
    assert any(first - last for first, last in ends) and any(last - first for first, last in ends)


def test_video_file_frames_are_extracted_once(tmp_path):
    dataset = datasets.load(str(write_video_dataset(tmp_path)))
    gray_frames = [np.full((96, 160, 3), 40 * t, np.uint8) for t in range(6)]
    source = write_clip(tmp_path / "clip.mp4", gray_frames)
    video = synthetic.generate_split("vis", "val")[0]
    frames = [replace(f, name=None) for f in video.frames[1:6:2]]
    video = replace(video, source=source, frames=frames, width=160, height=96)
    dataset = replace(dataset, videos=[video], categories=video.categories)
    corpus = DatasetCorpus(dataset, "vis", tmp_path / "cache")
    files = corpus.videos[0][1]
    assert [read_image(file).mean() for file in files] == pytest.approx([40, 120, 200], abs=3)
    written = [file.stat().st_mtime_ns for file in files]
    DatasetCorpus(dataset, "vis", tmp_path / "cache")
    assert [file.stat().st_mtime_ns for file in files] == written


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame.unlink(), r"4\.png: No such file"),
        (lambda frame: frame.write_text("text"), r"4\.png: not an image"),
        (lambda frame: Image.new("RGB", (9, 9)).save(frame), r"4\.png: is 9×9, but .* 64×32"),
    ],
)
def test_invalid_frame_is_reported_before_sampling(tmp_path, corrupt, message):
    path = write_video_dataset(tmp_path)
    corrupt(tmp_path / "clip/4.png")
    with pytest.raises(CarqError, match=message):
        build_sampler(path)


def test_dataset_with_only_crowds_is_rejected(tmp_path):
    path = write_video_dataset(tmp_path)
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"annotations": content["annotations"][2:]}))
    with pytest.raises(CarqError, match="no masks to train on"):
        build_sampler(path)


def test_synthetic_objects_cross_hide_leave_and_enter():
    events = set()
    for video in synthetic.generate_split("vis", "val"):
        seen = {id: "".join(".x"[id in f.masks] for f in video.frames) for id in video.tracks}
        events |= {"enter" for s in seen.values() if s[0] == "."}
        events |= {"leave" for s in seen.values() if s[-1] == "."}
        events |= {"hide" for s in seen.values() if "." in s.strip(".")}
        shared_frames = [f.masks for f in video.frames if {4, 5} <= f.masks.keys()]
        if len({masks[4].box[0] < masks[5].box[0] for masks in shared_frames}) == 2:
            assert video.tracks[4].category_id == video.tracks[5].category_id
            events.add("cross")
    assert events == {"enter", "leave", "hide", "cross"}


@pytest.mark.parametrize("task", ["vis", "vps", "mots"])
def test_synthetic_corpus_matches_the_training_split(task):
    (image,), (id_maps,), labels = SyntheticCorpus(task).read_clip(0, [8])
    truth, unseen = (synthetic.generate_video(task, split, 0) for split in ("train", "val"))
    assert np.array_equal(image, read_image(truth.source / truth.frames[8].name))
    assert not np.array_equal(image, read_image(unseen.source / unseen.frames[8].name))
    for id, mask in truth.frames[8].masks.items():
        (segment_id,) = torch.tensor(id_maps[mask.to_array()]).unique()
        assert truth.categories[labels[segment_id - 1]].id == truth.tracks[id].category_id
    assert (id_maps > 0).all() == (task == "vps")
