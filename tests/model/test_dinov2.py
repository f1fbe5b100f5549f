"""carq's DINOv2 against the one in transformers."""

import pytest
import torch
from footage import generate_moving_frames
from torch.testing import assert_close

from carq_cli.checkpoints.dinov2 import load_dinov2
from carq_cli.checkpoints.hub import DINOV2
from carq_cli.errors import CarqError
from carq_cli.model.preprocessing import to_input_tensor

CPU = torch.device("cpu")


def test_patch_features_match_transformers():
    from transformers import Dinov2Model

    image = to_input_tensor(next(generate_moving_frames()), (70, 112))
    images = torch.stack([image, image.flip(2)])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        reference = Dinov2Model.from_pretrained(DINOV2.fetch_directory())
        expected = reference((images / 255 - mean) / std).last_hidden_state[:, 1:].view(2, 5, 8, -1)

    images = images.permute(0, 2, 3, 1)
    assert_close(load_dinov2(CPU, "fp32")(images), expected, atol=2e-3, rtol=1e-3)
    assert torch.cosine_similarity(load_dinov2(CPU)(images), expected, 3).mean() > 0.99


def test_directory_with_another_model_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("")
    monkeypatch.setenv("CARQ_DINOV2", str(tmp_path))
    with pytest.raises(CarqError, match=f"{tmp_path}: not a DINOv2"):
        load_dinov2(CPU)
