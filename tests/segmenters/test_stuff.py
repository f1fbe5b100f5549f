"""Temporal smoothing of stuff classes. Only the stuff head's output is scripted."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from footage import CATEGORIES, HEIGHT, WIDTH, InMemorySource, build_toy_network, render_scene

from carq_cli.annotations import Category
from carq_cli.media.source import DecodedFrame
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

ROAD, GRASS = Category(149, "road", isthing=False), Category(193, "grass", isthing=False)


@dataclass
class TimedClip(InMemorySource):
    rate: float = 10

    def pictures(self, *arguments):
        for decoded_frame in super().pictures(*arguments):
            yield DecodedFrame(
                decoded_frame.index, decoded_frame.pixels, decoded_frame.index / self.rate
            )


def segment_road(frames, probabilities, rate=10, journal=None, progress=lambda done: None):
    """Return road masks [T, H, W], given the head's road `probabilities`. The rest is grass."""
    network = build_toy_network(categories=(*CATEGORIES, ROAD, GRASS))
    network.stuff_classes = ROAD, GRASS
    probabilities = iter(probabilities)

    def predict_stuff(features):
        road = torch.as_tensor(next(probabilities)).float().expand(HEIGHT // 8, WIDTH // 8)
        return torch.stack([road, 1 - road, 0 * road]).log()

    network.predict_stuff = predict_stuff
    annotator = Annotator(Settings(task="vps", classes=("road", "grass")), "cpu", network)
    with annotator.annotate(TimedClip(frames, rate), journal, progress) as video:
        road_masks = np.zeros((len(frames), HEIGHT, WIDTH), bool)
        for frame in video.frames:
            for id, mask in frame.masks.items():
                if video.tracks[id].category_id == ROAD.id:
                    road_masks[frame.index] = mask.to_array()
        return road_masks


def test_a_near_tie_keeps_its_class():
    probabilities = [0.6] * 4 + [0.42] * 8 + [0.6] * 4 + [0.42] * 8
    assert segment_road([render_scene([])] * 24, probabilities).all()


@pytest.mark.parametrize("rate", [5, 30])
def test_class_change_takes_about_a_second_at_any_frame_rate(rate):
    road_masks = segment_road(
        [render_scene([])] * 4 * rate, [0.95] * 2 * rate + [0.05] * 2 * rate, rate
    )
    assert road_masks.mean((1, 2)).sum() / rate - 2 == pytest.approx(0.9, abs=0.25)


def test_class_changes_immediately_at_a_cut():
    road_masks = segment_road(
        [render_scene([])] * 8 + [render_scene([], seed=1)], [0.95] * 8 + [0.4]
    )
    assert road_masks[-2].all() and not road_masks[-1].any()


def test_class_changes_immediately_where_the_image_changes():
    changed = render_scene([((255, 255, 255), 64, 32, 24, 24)])
    road_masks = segment_road([render_scene([])] * 8 + [changed], [0.95] * 8 + [0.4])[-1]
    assert not road_masks[40:48, 72:80].any() and road_masks[:, :40].all()


def test_outline_follows_a_pan_of_less_than_one_cell():
    pans, columns = range(0, 40, 2), np.arange(4, WIDTH, 8)
    probabilities = [((100 - pan - columns) / 16 + 0.5).clip(0.1, 0.9) for pan in pans]
    road_masks = segment_road([render_scene([], pan) for pan in pans], probabilities, rate=30)
    assert np.median(road_masks[-1].sum(1)) == pytest.approx(100 - pans[-1], abs=4)


def test_a_resumed_run_has_the_same_votes(tmp_path, monkeypatch):
    frames = [render_scene([], pan) for pan in range(10)]
    probabilities = np.random.default_rng(0).random((10, HEIGHT // 8, WIDTH // 8))
    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)

    def interrupt_at_frame_5(done):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        segment_road(
            frames, probabilities, journal=tmp_path / "journal", progress=interrupt_at_frame_5
        )
    resumed = segment_road(frames, probabilities[5:], journal=tmp_path / "journal")
    assert (resumed == segment_road(frames, probabilities)).all()
