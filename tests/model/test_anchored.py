"""Anchors and their propagation, on pixel maps that are built from known objects."""

import math

import pytest
import torch

from carq_cli.annotations import Category
from carq_cli.checkpoints.store import build_network
from carq_cli.model.anchored import anchors
from carq_cli.model.anchored import pixel_decoder as channels
from carq_cli.model.anchored.decoder import QueryFields
from carq_cli.model.anchored.network import LOST_FRAME_COUNT
from carq_cli.model.config import ModelConfig
from carq_cli.model.features import Features
from carq_cli.training.objectives.anchor_losses import compute_anchor_loss, compute_target_anchors

HEIGHT, WIDTH = 12, 28
SPREAD = 1.5


def build_pixel_map(*centroids):
    """Return the exact pixel map [1, D, h, w] of discs of radius 3 at `centroids`."""
    pixels = torch.zeros(channels.MONOMIALS.stop, HEIGHT, WIDTH)
    coordinates = channels.compute_cell_coordinates(pixels)
    pixels[[channels.FOREGROUND, channels.CENTER]] = -10
    predicted = coordinates.clone()
    for centroid in torch.tensor(centroids).view(-1, 2, 1):
        distances = (coordinates - centroid[..., None]).norm(dim=0)
        inside = distances < 3
        pixels[channels.FOREGROUND, inside] = 6
        pixels[channels.CENTER, inside] = 4 - 3 * distances[inside]
        predicted[:, inside] = centroid
    pixels[channels.ANCHOR][:2] = math.log(SPREAD)
    pixels[channels.MONOMIALS] = torch.cat([predicted, predicted**2, torch.ones(1, HEIGHT, WIDTH)])
    return pixels[None]


def build_anchors(*centroids):
    return torch.tensor([[[math.log(SPREAD)] * 2 + [*centroid] for centroid in centroids]])


def track_centroids(frames):
    """Return each frame's rounded x by id, from a decoder whose classifier is a fixed rule."""
    config = ModelConfig(
        family="dinov2", categories=(Category(1, "disc"),), queries=3, dim=8, heads=1, blocks=2
    )
    torch.manual_seed(0)
    network, state, tracks = build_network(config).eval().requires_grad_(False), None, []
    for centroids in frames:
        pixels = build_pixel_map(*centroids)

        def predict_probabilities(features, queries, pixels=pixels):
            fields = QueryFields.from_tensor(queries)
            duplicates = anchors.compute_duplicate_scores(fields.anchor, fields.age[..., 0])
            scores = anchors.sample_center_scores(pixels, fields.anchor) * (1 - duplicates)
            return scores[..., None]

        network.predict_probabilities = predict_probabilities
        level = torch.zeros(1, 1, 8, HEIGHT // 4, WIDTH // 4)
        frame = Features((level,), (pixels[:, None],), (pixels[:, None],))
        queries, state = network.decode_frame(frame, state or network.create_initial_state(frame))
        fields = QueryFields.from_tensor(state.queries)
        rows = zip(
            network.compute_query_ids(queries)[0], fields.anchor[0], fields.score[0], strict=True
        )
        tracks.append({int(id): round(float(a[2]), 1) for id, a, score in rows if score > 0.5})
    return tracks


def test_distance_coefficients_give_the_squared_distance_in_standard_deviations():
    anchor = torch.tensor([math.log(2), math.log(4), 3, -1])
    x, y = 7, 11
    monomials = torch.tensor([x, y, x * x, y * y, 1.0])
    assert anchors.compute_distance_coefficients(anchor) @ monomials == pytest.approx(
        -(2**2 + 3**2)
    )


def test_peaks_go_to_free_queries_and_skip_covered_objects():
    pixels = build_pixel_map((-8.5, 0.5), (6.5, 1.5))
    is_carried = torch.tensor([[False, True, False]])
    found, scores = anchors.find_peaks(pixels, build_anchors(*[(-8.5, 0.5)] * 3), is_carried)
    assert found[0, 0, 2:].tolist() == [6.5, 1.5]
    assert scores[0, 0] > 0.9 and scores[0, 2] < 0.01


def test_only_the_lower_priority_anchor_of_a_pair_is_a_duplicate():
    found = build_anchors((0, 0), (SPREAD, 0), (20, 0), (20, 0))
    scores = anchors.compute_duplicate_scores(found, torch.tensor([[1.0, 2, 1, 1]]))
    assert scores[0].tolist() == pytest.approx([math.exp(-0.5), 0, 0, 1], abs=1e-6)


def test_ids_follow_objects_that_pass_each_other():
    frames = [[(x, -3.5), (-x, 3.5)] for x in (-8.5, -5.5, -2.5, 0.5, 3.5, 6.5)]
    tracks = track_centroids(frames)
    first, second = sorted(tracks[0], key=tracks[0].get)
    assert tracks == [{first: a[0], second: b[0]} for a, b in frames]


@pytest.mark.parametrize(("gap", "id_count"), [(LOST_FRAME_COUNT - 1, 1), (LOST_FRAME_COUNT, 2)])
def test_an_id_outlasts_a_short_gap_and_is_never_reused(gap, id_count):
    first, *hidden, last = track_centroids([[(0.5, 0.5)], *[[]] * gap, [(1.5, 0.5)]])
    assert not any(hidden) and [*first.values(), *last.values()] == [0.5, 1.5]
    assert len(first | last) == id_count


def test_target_anchors_are_the_moments_of_a_mask():
    mask = torch.zeros(5, 7)
    mask[1, 4:7] = 1
    coordinates = channels.compute_cell_coordinates(mask).flatten(1)
    [anchor] = compute_target_anchors(mask.view(1, -1), coordinates).tolist()
    assert anchor == pytest.approx(
        [math.log(2 / 3 + 0.25) / 2, math.log(0.25) / 2, 2, -1], abs=1e-5
    )


def test_the_anchor_loss_measures_centroid_errors_and_skips_ignored_pixels():
    pixels = build_pixel_map((-8.5, 0.5), (6.5, 1.5))[:, None]
    is_inside = pixels[:, :, channels.FOREGROUND] > 0
    ids = is_inside * (1 + (torch.arange(WIDTH) > WIDTH // 2))

    def compute_loss(pixels, ids):
        return float(compute_anchor_loss(pixels, ids.kron(torch.ones(4, 4, dtype=torch.long)), 2))

    shifted = pixels.clone()
    shifted[:, :, channels.MONOMIALS.start] += 3
    # Each disc is 5 × 5 cells, whose variance is 2, plus the minimum of 0.25.
    assert compute_loss(shifted, ids) - compute_loss(pixels, ids) == pytest.approx(3 / 1.5, 1e-4)
    unlabelled, ignored = (torch.where(ids == 2, value, ids) for value in (0, -1))
    assert compute_loss(pixels, unlabelled) > compute_loss(pixels, ignored) + 1
