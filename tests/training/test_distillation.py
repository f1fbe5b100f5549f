"""Training the `dinov2` model on one video, with the real DINOv2, and running it on another."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from fake_accelerator import enable_fake_accelerator
from PIL import Image
from safetensors.torch import load_file
from training_helpers import write_video_dataset

import carq_cli
from carq_cli.checkpoints.load import load_network
from carq_cli.deploy.onnx import write_onnx
from carq_cli.errors import UsageError
from carq_cli.mask import split_label_map
from carq_cli.model.dinov2 import Dinov2
from carq_cli.model.features import Features
from carq_cli.training.data.augmentation import LabelledClip
from carq_cli.training.data.feature_cache import augment_encoded_sample
from carq_cli.training.data.network_sizes import choose_network_sizes
from carq_cli.training.data.sampling import ClipSampler, Sample
from carq_cli.training.data.splits import load_splits
from carq_cli.training.loop import run_training
from carq_cli.training.objectives.clips import build_clip_objective
from carq_cli.training.recipe import Recipe, SamplingConfig, merge_tables, resolve_recipe

HEIGHT, WIDTH = 96, 128
TRAINING_PATHS = [[(20 + 3 * t, 25), (100 - 2 * t, 70)] for t in range(6)]
TEST_PATHS = [[(15 + 4 * t, 18), (110 - 4 * t, 46), (64, 80)] for t in range(24)]


def render_discs(centers):
    """Return an RGB image of identical discs at `centers`, and its id map."""
    image = np.random.default_rng(0).integers(20, 90, (HEIGHT, WIDTH, 3), np.uint8)
    id_map = np.zeros((HEIGHT, WIDTH), np.uint8)
    for id, center in enumerate(centers, 1):
        cv2.circle(image, center, 8, (240, 200, 60), cv2.FILLED)
        cv2.circle(id_map, center, 8, id, cv2.FILLED)
    return image, id_map


def write_disc_dataset(directory, paths):
    """Write the frames of discs on `paths` and their COCO-video labels. Return the file's path."""
    (directory / "clip").mkdir(parents=True)
    images, id_maps = zip(*map(render_discs, paths), strict=True)
    names = [f"clip/{t:02}.png" for t in range(len(paths))]
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(directory / name)
    masks = [dict(split_label_map(x)) for x in id_maps]
    video = {"id": 1, "width": WIDTH, "height": HEIGHT, "length": len(paths), "file_names": names}
    annotations = [
        {"id": id, "video_id": 1, "category_id": 1, "segmentations": [x[id].rle for x in masks]}
        for id in masks[0]
    ]
    categories = [{"id": 1, "name": "disc"}]
    content = {"videos": [video], "categories": categories, "annotations": annotations}
    (directory / "videos.json").write_text(json.dumps(content))
    return directory / "videos.json"


def make_recipe(dataset, **overrides):
    fields = {
        "task": "vis",
        "dataset": str(dataset),
        "model": "dinov2",
        "hold_back": 0,
        "network": {"size": HEIGHT, "queries": 6, "encoder": {"blocks": 1}},
        "sampling": {"crop": 64, "pool": 32, "movers": 1},
    }
    return resolve_recipe(merge_tables(fields, overrides))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_disc_dataset(tmp_path_factory.mktemp("data"), TRAINING_PATHS)


@pytest.fixture(scope="module")
def run(dataset):
    run_training(make_recipe(dataset, steps=100), dataset.parent / "run", "cpu", quiet=True)
    return dataset.parent / "run"


def test_a_model_trained_on_two_objects_tracks_three_in_another_video(run, tmp_path, carq):
    labels = write_disc_dataset(tmp_path / "data", TEST_PATHS)
    assert (
        carq("segment", labels.parent / "clip", "--model", run, "-o", tmp_path / "out").status == 0
    )
    [video] = carq_cli.read(tmp_path / "out/clip")
    ids = [
        [[id for id, mask in frame.masks.items() if mask.to_array()[y, x]] for x, y in centers]
        for frame, centers in zip(video.frames, TEST_PATHS, strict=True)
    ]
    assert sorted(ids[0]) == [[1], [2], [3]] and ids == [ids[0]] * len(ids)
    report = carq("eval", "--dataset", labels, "--model", run, "--json")
    assert json.loads(report.out)["AP50"] > 99


def test_a_checkpoint_omits_dinov2_and_loads_only_the_blocks_in_use(run):
    assert not any("dinov2" in name for name in load_file(run / "model.safetensors"))
    assert len(load_network(str(run)).dinov2.blocks) == 1


def test_the_onnx_graph_keeps_the_ids_of_objects(run, tmp_path):
    write_onnx(load_network(str(run)), tmp_path / "step.onnx", HEIGHT, WIDTH)
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    names = [output.name for output in session.get_outputs()]
    state = {
        x.name: np.zeros(x.shape, bool if "bool" in x.type else np.float32)
        for x in session.get_inputs()[1:]
    }
    id_orders = set()
    for centers in TEST_PATHS:
        image = render_discs(centers)[0].transpose(2, 0, 1)[None].astype(np.float32)
        outputs = dict(zip(names, session.run(None, {"image": image, **state}), strict=True))
        state = {name: outputs[f"next_{name}"] for name in state}
        masks, ids = outputs["masks"][outputs["ids"] > 0], outputs["ids"][outputs["ids"] > 0]
        id_orders.add(tuple(ids[masks[:, y // 4, x // 4].argmax()] for x, y in centers))
    [order] = id_orders
    assert len(set(order)) == 3


def test_a_resumed_run_has_identical_weights_and_can_be_trained_again(dataset, tmp_path):
    overrides = {"anneal": 0, "sampling": {"pool": 4}}
    for name, steps in ("parts", 2), ("parts", 3), ("whole", 3):
        recipe = make_recipe(dataset, steps=steps, **overrides)
        run_training(recipe, tmp_path / name, "cpu", quiet=True)
    recipe = make_recipe(dataset, steps=1, rate=0, model=str(tmp_path / "whole"), **overrides)
    run_training(recipe, tmp_path / "again", "cpu", quiet=True)
    parts, whole, again = (
        load_file(tmp_path / name / "model.safetensors") for name in ("parts", "whole", "again")
    )
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert again["trunk.output.weight"].equal(whole["trunk.output.weight"])


def test_a_step_on_the_pool_does_not_run_dinov2(dataset, tmp_path, monkeypatch):
    recipe = make_recipe(dataset, sampling={"pool": 2}, hold_back=0.3)
    objective = build_clip_objective(recipe, tmp_path, torch.device("cpu"))
    monkeypatch.delattr(Dinov2, "forward")
    sum(objective([objective.samples[7], objective.held_back_samples[0]]).values()).backward()
    assert objective.network.trunk.projection[1][0].weight.grad.any()
    assert not any(x.requires_grad for x in objective.network.dinov2.parameters())


@torch.no_grad()
def test_losses_and_tracks_are_the_same_on_an_accelerator(dataset, run, tmp_path):
    def compute_outputs(device):
        recipe = make_recipe(dataset, model=str(run), sampling={"pool": 2})
        objective = build_clip_objective(recipe, tmp_path / device.type, device)
        torch.manual_seed(0)
        losses = objective([objective.samples[0], objective.samples[1]])
        images = (render_discs(centers)[0] for centers in TEST_PATHS[:3])
        frames = carq_cli.track(images, model=str(run), device=str(device))
        boxes = [{id: [*mask.box] for id, mask in frame.masks.items()} for frame in frames]
        return {name: x.item() for name, x in losses.items()}, boxes

    expected_losses, expected_boxes = compute_outputs(torch.device("cpu"))
    with enable_fake_accelerator() as device:
        losses, boxes = compute_outputs(device)
    assert losses == pytest.approx(expected_losses, rel=0.01)
    assert boxes == expected_boxes and len(boxes[-1]) == 3


def test_half_precision_is_refused(dataset, tmp_path):
    with pytest.raises(UsageError, match="precision must be fp32"):
        run_training(make_recipe(dataset, precision="bf16"), tmp_path / "run", "cpu")


def load_corpus(path):
    return load_splits(Recipe(dataset=str(path), hold_back=0), path.parent / "cache").corpus


@pytest.mark.parametrize(
    ("side", "count", "size", "query_count"),
    [(10, 2, 360, 16), (20, 12, 180, 24), (1, 1, 896, 16), (100, 1, 160, 16)],
)
def test_the_input_size_and_query_count_follow_the_labels(side, count, size, query_count):
    id_map = np.zeros((200, 300), np.int16)
    for index in range(count):
        id_map[:side, index * side : (index + 1) * side] = index + 1
    corpus = SimpleNamespace(frame_counts=[40], read_clip=lambda *_: LabelledClip([], [id_map], []))
    assert choose_network_sizes(corpus) == {"size": size, "queries": query_count}


@pytest.mark.parametrize("length", [1, 6])
def test_labels_stay_aligned_in_rotated_crops_with_copies(tmp_path, length):
    sampling = SamplingConfig(crop=64, rotate=180, zoom=1.3, movers=3)
    sampler = ClipSampler(
        load_corpus(write_video_dataset(tmp_path, length)), sampling, 3, 64, 16, 0
    )
    samples = [sampler[index] for index in range(12)]
    assert max(len(sample.labels) for sample in samples) > 3
    for images, id_maps, labels, _ in samples:
        assert images.shape == (3, 3, 64, 64)
        # Red is class 0, green class 1 and blue a crowd.
        expected = torch.tensor([-1, *labels.tolist(), 2])[id_maps.long()]
        is_saturated = images.amax(1) > 240
        assert images.argmax(1)[is_saturated].equal(expected[is_saturated])


def test_cached_features_are_mirrored_and_reversed_with_their_labels():
    id_maps = torch.arange(2 * 3 * 4).view(2, 3, 4)
    sample = Sample(Features((id_maps[None, :, None],)), id_maps, torch.zeros(0))
    variants = [augment_encoded_sample(sample, np.random.default_rng(seed)) for seed in range(20)]
    assert all(x.images.levels[0][0, :, 0].equal(x.id_maps) for x in variants)
    assert {int(x.id_maps[0, 0, 0]) for x in variants} == {0, 3, 12, 15}
