"""Fine-tuning `coco` on small frames."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from training_helpers import write_panoptic_dataset, write_video_dataset

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.checkpoints.load import WEIGHTS_DIRECTORY, load_network
from carq_cli.checkpoints.store import read_checkpoint
from carq_cli.errors import UsageError
from carq_cli.mask import Mask
from carq_cli.media.frames import open_source
from carq_cli.model.config import LinearProbeConfig
from carq_cli.model.detr.linear_probe import LinearProbe
from carq_cli.model.detr.network import Detr
from carq_cli.model.preprocessing import to_input_tensor
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator
from carq_cli.training.data.corpus import DatasetCorpus
from carq_cli.training.distributed import ProcessGroup
from carq_cli.training.loop import run_training
from carq_cli.training.objectives.frames import build_frame_objective
from carq_cli.training.recipe import merge_tables, resolve_recipe
from carq_cli.training.trainer import Trainer

CPU = torch.device("cpu")
CLIP = Path(__file__).parents[2] / "examples/clip.mp4"


@pytest.fixture(scope="module")
def base_network():
    return load_network("coco")


@pytest.fixture(scope="module")
def example_image():
    return list(open_source(CLIP).pictures())[12].pixels


def write_stars(directory, count, seed):
    """Write `count` labelled images of a star, which DETR does not detect, on smooth noise."""
    rng, frames = np.random.default_rng(seed), []
    directory.mkdir()
    for t in range(count):
        pixels = cv2.resize(rng.integers(40, 160, (5, 7, 3), np.uint8), (192, 128))
        angles = np.arange(10) * np.pi / 5 + rng.uniform(0, 1)
        spokes = np.resize([26, 13], 10)[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        corners = (spokes + rng.uniform((30, 30), (160, 98))).astype(np.int32)
        inside = cv2.fillPoly(np.zeros((128, 192), np.uint8), [corners], 1) > 0
        pixels[inside] = 255, 220, 0
        Image.fromarray(pixels).save(directory / f"{t}.png")
        frames.append(Frame(t, {t + 1: Mask.from_array(inside)}, name=f"{t}.png"))
    tracks = {t + 1: Track(t + 1, 1) for t in range(count)}
    video = Video("stars", 192, 128, [Category(1, "star")], tracks, frames, directory)
    formats.write("coco-video", video, directory)
    return video


@pytest.fixture(scope="module")
def fine_tuned_run(tmp_path_factory):
    """The run, and its log's last entry."""
    directory = tmp_path_factory.mktemp("fine-tuned")
    write_stars(directory / "data", 10, 0)
    options = {"task": "vis", "dataset": str(directory / "data"), "root": str(directory / "data")}
    small = {"network": {"size": 128}, "sampling": {"pool": 24, "movers": 0}, "steps": 100}
    recipe = resolve_recipe(options | small | {"keep_classes": True, "batch": 2})
    return directory / "run", run_training(recipe, directory / "run", "cpu", quiet=True)


@torch.no_grad()
def predict_image(network, pixels):
    frame = network.encode_images(to_input_tensor(pixels, (192, 352))[None])
    queries, _ = network.decode_frame(frame, network.create_initial_state(frame))
    boxes = network.predict_boxes(frame, queries)[0]
    masks = network.predict_masks(frame, queries[0, :8], boxes[:8]).logits
    return network.predict_probabilities(frame, queries)[0], boxes, masks


def test_a_new_class_is_found_at_the_default_threshold_and_scored(fine_tuned_run, tmp_path):
    run, last = fine_tuned_run
    assert last["per_class"]["star"]["AP50"] > 50
    assert "held back" in (run / "progress.log").read_text()
    unseen = write_stars(tmp_path / "unseen", 1, 1)
    annotator = Annotator(Settings(model=str(run)), "cpu")
    with annotator.annotate(open_source(tmp_path / "unseen/0.png")) as video:
        [id] = [track.id for track in video.tracks.values() if track.category_id == 1]
        predicted = video.frames[0].masks[id].to_array()
        expected = unseen.frames[0].masks[1].to_array()
    assert (predicted & expected).sum() > 0.6 * (predicted | expected).sum()


def test_new_class_has_no_false_positives_and_kept_classes_are_unchanged(
    fine_tuned_run, base_network, example_image
):
    network = load_network(str(fine_tuned_run[0]))
    assert [c.name for c in network.classes] == ["star", *(c.name for c in base_network.classes)]
    assert len({c.id for c in network.config.categories}) == 1 + len(base_network.config.categories)
    (scores, boxes, masks) = predict_image(network, example_image)
    before = predict_image(base_network, example_image)
    assert before[0].max() > 0.9 and scores[:, 0].max() < 0.5
    confident = before[0].sum(1) > 0.5
    torch.testing.assert_close(scores[:100, 1:][confident], before[0][confident], atol=0.03, rtol=0)
    assert boxes[:100].equal(before[1]) and ((masks > 0) == (before[2] > 0)).float().mean() > 0.99
    assert network.get_size_penalized_classes().tolist() == [False] + [True] * 80


@torch.no_grad()
def test_crop_classifier_recognizes_an_object_that_the_probe_is_uncertain_of(
    fine_tuned_run, tmp_path
):
    _, stored = read_checkpoint(fine_tuned_run[0] / "model.safetensors")
    assert not any("dinov2" in name for name in stored)
    network = load_network(str(fine_tuned_run[0]))
    write_stars(tmp_path / "unseen", 1, 1)
    image = to_input_tensor(np.array(Image.open(tmp_path / "unseen/0.png")), (128, 192))
    frame = network.encode_images(image[None])
    queries, _ = network.decode_frame(frame, network.create_initial_state(frame))
    probe = network.lessons[0]
    probe.weight.zero_()
    probe.bias[0] = 0.5 * (probe.crop_classifier.min_logits[0].clamp(max=0) + 0.1)
    assert network.predict_probabilities(frame, queries)[0, :, 0].max() > 0.9
    probe.crop_classifier = None
    assert network.predict_probabilities(frame, queries)[0, :, 0].max() < 0.6


def build_objective(directory, **overrides):
    options = {"task": "vis", "batch": 1, "steps": 2, "hold_back": 0}
    recipe = resolve_recipe(
        merge_tables(options, {"sampling": {"pool": 1, "sizes": [64]}}, overrides)
    )
    return build_frame_objective(recipe, directory / "cache", CPU), recipe


def find_trained_modules(objective, recipe):
    """Run two steps, and return the names of the modules that changed."""
    before = {name: x.clone() for name, x in objective.network.state_dict().items()}
    trainer = Trainer(objective, recipe, ProcessGroup(CPU))
    for index in range(2):
        trainer.run_step([objective.samples[index]])
    after = objective.network.state_dict()
    return {name.split(".")[0] for name in before if not before[name].equal(after[name])}


def test_fine_tuned_model_can_be_fine_tuned_again(fine_tuned_run, tmp_path, example_image):
    data = str(write_video_dataset(tmp_path))
    rebuilt, recipe = build_objective(
        tmp_path, dataset=data, model=str(fine_tuned_run[0]), keep_classes=True
    )
    assert [c.name for c in rebuilt.network.classes[:3]] == ["ünder <b>", "person", "star"]
    assert find_trained_modules(rebuilt, recipe) == {"lessons"}
    earlier = load_network(str(fine_tuned_run[0])).lessons[0].state_dict()
    torch.testing.assert_close(rebuilt.network.lessons[0].state_dict(), earlier, atol=0, rtol=0)
    assert predict_image(rebuilt.network.eval(), example_image)[0].shape == (300, 82)


def test_known_class_is_still_detected_and_features_are_cached(
    tmp_path, base_network, example_image, monkeypatch
):
    data = str(write_video_dataset(tmp_path))
    first, _ = build_objective(tmp_path, dataset=data, sampling={"pool": 6})
    assert first.network.classes == (Category(0, "ünder <b>"), Category(7, "person"))
    people = predict_image(base_network, example_image)[0][:, 0]
    assert people.max() > 0.9
    now = predict_image(first.network.eval(), example_image)[0][:100, 1]
    torch.testing.assert_close(now[people > 0.5], people[people > 0.5], atol=0.03, rtol=0)
    monkeypatch.delattr(Detr, "encode_images")
    rebuilt, _ = build_objective(tmp_path, dataset=data, sampling={"pool": 6})
    assert rebuilt.samples[5].queries.equal(first.samples[5].queries)


def test_frames_beyond_the_pool_are_used(tmp_path, monkeypatch):
    frame_indices, read_clip = [], DatasetCorpus.read_clip

    def record_read(corpus, video, frames):
        frame_indices.extend(frames)
        return read_clip(corpus, video, frames)

    monkeypatch.setattr(DatasetCorpus, "read_clip", record_read)
    losses, recipe = build_objective(
        tmp_path, dataset=str(write_video_dataset(tmp_path)), min_epochs=1
    )
    assert sorted(frame_indices) == list(range(6))  # for the classifier
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == recipe.sampling.pool == 1
    trainer = Trainer(losses, recipe, ProcessGroup(CPU))
    while not trainer.is_finished:
        trainer.run_step([losses.samples[trainer.completed_steps]])
    assert trainer.completed_steps == 6 and sorted(frame_indices[6:]) == sorted(frame_indices[1:6])


def test_explicit_steps_are_not_extended_to_an_epoch():
    options = {"task": "vis", "dataset": "labels.json"}
    assert (
        resolve_recipe(options).min_epochs,
        resolve_recipe(options | {"steps": 5}).min_epochs,
    ) == (
        1,
        0,
    )


def test_short_run_on_a_named_dataset_encodes_and_scores_few_frames(tmp_path, monkeypatch):
    encoded_images, encode_images = [], Detr.encode_images

    def record_encoding(network, images):
        encoded_images.extend(images)
        return encode_images(network, images)

    monkeypatch.setattr(Detr, "encode_images", record_encoding)
    options = {"task": "vis", "dataset": "synthetic", "model": "coco", "steps": 2}
    recipe = resolve_recipe(options | {"parts": ["classifier"]})
    assert "AP" in run_training(recipe, tmp_path, "cpu", quiet=True)["scores"]
    assert 20 < len(encoded_images) <= 20 + 16  # The probe's samples, and one validation video.
    assert "scored on 1 of 40" in (tmp_path / "progress.log").read_text()


@pytest.mark.parametrize(("parts", "step_count"), [([], 120), (["finder"], 300)])
def test_few_frames_get_few_steps_unless_a_detector_is_trained(tmp_path, parts, step_count):
    options = {"task": "vis", "dataset": str(write_video_dataset(tmp_path)), "hold_back": 0}
    small = {"sampling": {"sizes": [64], "views": 1}, "parts": ["classifier", *parts]}
    recipe = resolve_recipe(options | small)
    objective = build_frame_objective(recipe, tmp_path / "cache", CPU)
    assert Trainer(objective, recipe, ProcessGroup(CPU)).recipe.steps == step_count
    assert objective.network.dinov2 is None


def test_other_held_back_data_is_encoded_anew(tmp_path):
    data = str(write_video_dataset(tmp_path))
    others = write_video_dataset(tmp_path / "other", 1), write_video_dataset(tmp_path / "third", 2)
    first, second = (build_objective(tmp_path, dataset=data, validation=str(x))[0] for x in others)
    assert not all(
        first.held_back_samples[n].queries.equal(second.held_back_samples[n].queries)
        for n in range(8)
    )


def test_heads_are_trained_and_detr_is_frozen(tmp_path):
    objective = build_objective(tmp_path, task="vps", dataset=str(write_panoptic_dataset(tmp_path)))
    assert find_trained_modules(*objective) == {"lessons", "mask_head", "stuff_head"}


def test_unlabelled_pixels_are_negatives_for_the_stuff_head(tmp_path):
    objective, _ = build_objective(
        tmp_path, task="vps", dataset=str(write_panoptic_dataset(tmp_path))
    )
    sample = objective.encode(objective.samples[0])
    everywhere = torch.tensor([9.0, -9]).view(1, 2, 1, 1).expand(1, 2, 8, 16)
    # Moss covers a quarter of the image, and each other pixel has a loss of 18.
    assert objective._compute_stuff_loss(everywhere, sample) > 18 * 0.6


@pytest.mark.parametrize(("name", "head"), [("masks", "mask_head"), ("stuff", "stuff_head")])
def test_the_shipped_recipes_train_one_head_and_keep_the_things(tmp_path, base_network, name, head):
    options = {
        "dataset": str(write_panoptic_dataset(tmp_path)),
        "sampling": {"pool": 1, "sizes": [64]},
    }
    recipe = resolve_recipe(options, WEIGHTS_DIRECTORY / f"{name}.toml")
    objective = build_frame_objective(recipe, tmp_path / "cache", CPU)
    assert find_trained_modules(objective, recipe) == {head}
    assert [c.name for c in objective.network.classes] == [c.name for c in base_network.classes]
    stuff = (Category(2, "moss", False),) if name == "stuff" else base_network.stuff_classes
    assert objective.network.stuff_classes == stuff


def test_probe_scores_equal_hand_computed_values():
    """One fitted class, and two base classes, of which the first maps to it."""
    probe = LinearProbe(LinearProbeConfig(known=2, taught=1), class_count=2, dim=4)
    probe.inherits = torch.eye(2)
    probe.bias = torch.tensor([5.0, 3]).log() - torch.tensor(2).log()
    scores = probe(
        probe.compute_logits(torch.ones(288)), torch.tensor(0.8), torch.tensor([0.1, 0.6])
    )
    assert scores.tolist() == pytest.approx([0.5 * 0.8 + 0.2 * 0.1, 0.2 * 0.6])


@pytest.mark.parametrize("change", [{"parts": ["encoder"]}, {"network": {"propagate": "all"}}])
def test_the_detector_cannot_be_changed(tmp_path, change):
    with pytest.raises(UsageError, match="DETR is frozen"):
        build_objective(tmp_path, dataset=str(write_video_dataset(tmp_path)), **change)
