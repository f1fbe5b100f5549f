import pytest
from editing_helpers import make_two_track_video, render_footage, save_result
from fake_engine import FakeEngine

from carq_cli.editing import Spreader


@pytest.fixture
def follower():
    return FakeEngine()


@pytest.fixture
def spreader(follower):
    return Spreader(follower)


@pytest.fixture
def ground_truth(tmp_path):
    return render_footage(make_two_track_video(), tmp_path / "frames")


@pytest.fixture
def result_directory(ground_truth, tmp_path):
    return save_result(ground_truth, tmp_path / "result")
