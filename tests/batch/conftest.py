from functools import partial

import pytest
from footage import generate_moving_frames, write_clip

from carq_cli import batch


@pytest.fixture
def clip(tmp_path, monkeypatch):
    """A clip of six frames at 10 fps, in the working directory."""
    monkeypatch.chdir(tmp_path)
    return write_clip(tmp_path / "walk.mp4", generate_moving_frames(6))


@pytest.fixture
def segment(toy_model):
    return partial(batch.segment, model=str(toy_model), preview=False)


@pytest.fixture
def carq(carq, toy_model):
    return partial(carq, "segment", "--model", toy_model)


@pytest.fixture
def loaded_models(monkeypatch):
    """The models loaded so far."""
    from carq_cli.stream import segmenter_factory

    loaded, load = [], segmenter_factory.load_network
    monkeypatch.setattr(
        segmenter_factory, "load_network", lambda name: loaded.append(name) or load(name)
    )
    return loaded
