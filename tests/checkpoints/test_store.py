"""carq's checkpoint format, its pretrained base, and device selection."""

import json

import pytest
import torch
from footage import build_toy_network
from safetensors import safe_open
from safetensors.torch import save_file

from carq_cli.checkpoints import hub
from carq_cli.checkpoints.load import load_network
from carq_cli.checkpoints.store import load_checkpoint, save_checkpoint
from carq_cli.devices import select_device
from carq_cli.errors import CarqError, UsageError


def test_checkpoint_round_trip_preserves_config_and_tensors(toy_model):
    saved, loaded = build_toy_network(), load_checkpoint(toy_model)
    assert loaded.config == saved.config
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "not a carq checkpoint"),
        ({"carq": "4"}, "newer carq"),
        ({"carq": "1", "config": '{"dim": -1}'}, "dim"),
        ({"carq": "1", "config": "{}"}, "do not fit"),
        ({"carq": "1", "config": '{"blocks": 100000000}'}, "blocks"),
        ({"carq": "2", "config": '{"blocks": 8000, "dim": 8000, "queries": 8}'}, "do not fit"),
        ({"carq": "2", "config": '{"grid": [8000, 8000], "size": 100000}'}, "size"),
    ],
)
def test_an_invalid_checkpoint_error_names_the_file_and_cause(tmp_path, metadata, cause):
    save_file({"x": torch.zeros(1)}, tmp_path / "wrong", metadata)
    with pytest.raises(CarqError, match=f"wrong: .*{cause}"):
        load_checkpoint(tmp_path / "wrong")


def test_a_download_error_explains_how_to_use_a_local_copy(tmp_path, monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *a, **k: None)
    with pytest.raises(CarqError, match=r"model\.safetensors .* set \$CARQ_DETR"):
        hub.DETR.fetch_directory()

    monkeypatch.setenv("CARQ_DETR", str(tmp_path))
    with pytest.raises(CarqError, match=r"has no config\.json"):
        hub.DETR.fetch_directory()
    for name in hub.MODEL_FILENAMES:
        (tmp_path / name).touch()
    assert hub.DETR.fetch_directory() == tmp_path


def test_a_checkpoint_records_its_base_and_rejects_a_different_one(tmp_path, monkeypatch):
    save_checkpoint(load_network("coco"), tmp_path / "mine")
    with safe_open(tmp_path / "mine", "pt") as file:
        base = json.loads(file.metadata()["config"])["base"]
    assert (base["name"], base["revision"]) == ("facebook/detr-resnet-50", hub.DETR.revision)

    (tmp_path / "config.json").touch()
    save_file({"fine_tuned.bias": torch.ones(1)}, tmp_path / "model.safetensors")
    monkeypatch.setenv("CARQ_DETR", str(tmp_path))
    with pytest.raises(CarqError, match="is not facebook/detr-resnet-50"):
        load_checkpoint(tmp_path / "mine")


@pytest.mark.parametrize(
    ("has_cuda", "mps", "expected_type"), [(1, 0, "cuda"), (0, 1, "mps"), (0, 0, "cpu")]
)
def test_auto_selects_the_best_device_with_a_working_driver(
    monkeypatch, has_cuda, mps, expected_type
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_cuda)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: mps)
    assert select_device("auto").type == expected_type
    for name in "cuda:1", "gpu":
        with pytest.raises(UsageError, match=name):
            select_device(name)
