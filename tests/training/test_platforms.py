"""Memory limits, Apple's MPS, spawned loader workers, and ImageNet initialization."""

import pickle

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from training_helpers import make_tiny_recipe, write_panoptic_dataset

from carq_cli.annotations import Category
from carq_cli.checkpoints import imagenet
from carq_cli.errors import CarqError
from carq_cli.model.mask2former.backbones import Swin
from carq_cli.training import memory_limit
from carq_cli.training.distributed import ProcessGroup
from carq_cli.training.initialization import initialize_network
from carq_cli.training.objectives import point_sampling
from carq_cli.training.objectives.clips import build_clip_objective
from carq_cli.training.recipe import resolve_recipe
from carq_cli.training.trainer import Trainer

CPU = torch.device("cpu")
# Without random points or batch statistics, which splitting a batch would change.
SPLIT_INVARIANT_FIELDS = {
    "loss": {"bce": 0, "dice": 0},
    "network": {"encoder": {"backbone": "resnet"}},
    "batch": 3,
}


def run_one_step(directory, patch_objective=lambda objective: None, **overrides):
    recipe = make_tiny_recipe(**overrides)
    torch.manual_seed(0)
    patch_objective(objective := build_clip_objective(recipe, directory, CPU))
    trainer = Trainer(objective, recipe, ProcessGroup(CPU))
    trainer.run_step([objective.samples[index] for index in range(recipe.batch)])
    return trainer, {name: x.grad for name, x in trainer.parameters.items()}


def test_microbatching_and_recomputation_preserve_gradients(tmp_path, monkeypatch):
    unlimited, expected = run_one_step(tmp_path, **SPLIT_INVARIANT_FIELDS)
    monkeypatch.setattr(memory_limit, "MAX_SAVED_ACTIVATION_BYTES", 1000)
    limited, gradients = run_one_step(tmp_path, **SPLIT_INVARIANT_FIELDS)
    assert (unlimited.microbatch_count, unlimited.objective.recompute_activations) == (1, False)
    assert (limited.microbatch_count, limited.objective.recompute_activations) == (3, True)
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0)


def test_out_of_memory_error_splits_the_batch(tmp_path):
    def limit_to_two_samples(objective):
        def raise_out_of_memory(module, inputs):
            if len(inputs[0]) > 2:
                raise torch.OutOfMemoryError

        objective.register_forward_pre_hook(raise_out_of_memory)

    trainer, gradients = run_one_step(tmp_path, limit_to_two_samples, **SPLIT_INVARIANT_FIELDS)
    assert (trainer.microbatch_count, trainer.objective.recompute_activations) == (2, False)
    torch.testing.assert_close(
        gradients, run_one_step(tmp_path, **SPLIT_INVARIANT_FIELDS)[1], atol=1e-5, rtol=0
    )


def test_insufficient_memory_for_one_sample_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limit, "MIN_CHECKED_OUTPUT_BYTES", 0)
    monkeypatch.setattr(memory_limit, "get_available_bytes", lambda: 1000)
    with pytest.raises(CarqError, match="too little free memory"):
        run_one_step(tmp_path)


@pytest.mark.skipif(not memory_limit.Path("/proc/self/cgroup").exists(), reason="needs Linux")
def test_available_memory_respects_the_cgroup_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limit, "CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory_limit.get_available_bytes() > 1000
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory_limit.get_available_bytes() < 1000


def test_step_uses_only_operators_that_mps_supports(tmp_path, monkeypatch):
    class Mps(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            assert function.__name__ != "take" and "border" not in str(
                (options or {}).get("padding_mode")
            )
            return function(*arguments, **options or {})

    for name in "_has_foreach_support", "_device_has_foreach_support":
        monkeypatch.setattr(f"torch.nn.utils.clip_grad.{name}", lambda *_: False)
    with Mps():
        assert run_one_step(tmp_path)[0].completed_steps == 1


def test_bilinear_sampling_equals_border_padding():
    torch.manual_seed(0)
    maps, points = torch.randn(2, 3, 4, 7), torch.rand(2, 200, 2)
    expected = F.grid_sample(maps, 2 * points[:, None] - 1, "bilinear", "border", False)[:, :, 0]
    torch.testing.assert_close(point_sampling.sample_bilinear(maps, points), expected)


def test_samples_are_pickled_without_the_network(tmp_path):
    recipe = make_tiny_recipe(task="vps", dataset=str(write_panoptic_dataset(tmp_path)))
    samples = build_clip_objective(recipe, tmp_path, CPU).samples
    pickled = pickle.dumps(samples)
    assert b"Mask2Former" not in pickled
    assert pickle.loads(pickled)[3].id_maps.equal(samples[3].id_maps)


@torch.no_grad()
def test_r50_starts_as_the_imagenet_model():
    recipe = resolve_recipe({"task": "vis", "dataset": "synthetic", "model": "r50"})
    trunk, image = initialize_network(recipe, [Category(1, "a")]).trunk, torch.randn(1, 3, 64, 64)
    expected = transformers.ResNetModel.from_pretrained(imagenet.RESNET.fetch_directory())(image)
    torch.testing.assert_close(trunk(image)[-1], expected.last_hidden_state, atol=1e-3, rtol=1e-3)


def test_swin_starts_from_a_classifiers_weights(tmp_path):
    swin = Swin([1, 1, 2, 1], 8, 1, 2)
    classifier = transformers.SwinForImageClassification(swin.model.config)
    classifier.save_pretrained(tmp_path)
    tensors = imagenet.load_imagenet_swin(swin, str(tmp_path))
    assert tensors.keys() == swin.state_dict(prefix="trunk.").keys()
    for x in classifier.swin.encoder.parameters():
        assert any(x.equal(y) for y in tensors.values())
