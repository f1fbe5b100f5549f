import pytest
from fake_examples import FakeDinov2, FakeSearchEngine


@pytest.fixture
def fake_models(monkeypatch, tmp_path):
    """Replace DINOv2 and SAM with fakes, and work in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "carq_cli.segmenters.examples.features.load_dinov2", lambda *_: FakeDinov2()
    )
    monkeypatch.setattr("carq_cli.propagation.engine.PropagationEngine", FakeSearchEngine)
    monkeypatch.setattr("carq_cli.segmenters.memory.Follower", FakeSearchEngine)
    monkeypatch.setattr("carq_cli.segmenters.examples.detector.ExampleDetector.fingerprint", "fake")
