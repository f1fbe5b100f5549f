"""The search of one frame: its geometry, and its results with fake networks."""

import numpy as np
import pytest
import torch
from fake_examples import FakeSearchEngine, render_objects

from carq_cli.annotations import Box, Category, Frame, Track, Video
from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame
from carq_cli.model.sam2.decoder import NEGATIVE_LABEL
from carq_cli.prompts import Prompt
from carq_cli.propagation.masks import MaskCrop
from carq_cli.segmenters.examples.collection import Example, ExampleSet, sample_objects
from carq_cli.segmenters.examples.detector import ExampleDetector
from carq_cli.segmenters.examples.features import FeatureEncoder, PatchGrid
from carq_cli.segmenters.examples.known_classes import KnownClassDetector
from carq_cli.segmenters.examples.prototypes import _select_background
from carq_cli.segmenters.examples.search import SearchMemory
from carq_cli.segmenters.examples.tiles import MAX_TILE_PATCHES, cover_patches, split_into_tiles


def create_detector(engine, image, box, name="object", mask=None):
    examples = [Example(1, Prompt(1, 0, mask, Box(*box)), "example", image)]
    arguments = torch.device("cpu"), "auto", None
    networks = FeatureEncoder(*arguments), KnownClassDetector(*arguments)
    return ExampleDetector(ExampleSet([Category(1, name)], examples), engine, *networks)


def test_coverage_is_the_mean_of_each_patch():
    pixels = np.zeros((40, 60), bool)
    pixels[7:33, 12:41] = np.random.default_rng(0).random((26, 29)) < 0.5
    coverage = PatchGrid(60, 40, 4, 6).compute_coverage(MaskCrop.from_mask(Mask.from_array(pixels)))
    assert coverage == pytest.approx(pixels.reshape(4, 10, 6, 10).mean((1, 3)))


@pytest.mark.parametrize("shape", [(1, 1), (24, 42), (45, 45), (3, 1000), (217, 385)])
def test_tiles_have_one_shape_and_cover_the_grid(shape):
    counts, tiles = np.zeros(shape), split_into_tiles(PatchGrid(4000, 4000, *shape))
    for tile in tiles:
        counts[tile] += 1
    assert counts.min() == 1 and len({counts[tile].shape for tile in tiles}) == 1
    assert counts[tiles[0]].size <= MAX_TILE_PATCHES


def test_sampling_prefers_confirmed_masks_and_skips_fragments():
    whole, fragment = (Mask.from_array(np.arange(100).reshape(10, 10) < n) for n in (50, 5))
    frames = [
        Frame(
            i, {1: fragment if 8 <= i < 16 else whole}, confirmed=frozenset({1} if i == 39 else ())
        )
        for i in range(40)
    ]
    samples = sample_objects([Video("v", 10, 10, [Category(1, "ant")], {1: Track(1, 1)}, frames)])
    assert [sample.prompt.frame for sample in samples] == [39, 3, 19, 27, 35]


def test_objects_of_15_pixels_are_found_in_a_4k_frame(fake_models):
    corners = [(0, 0), (100, 1000), (115, 1000), (3825, 2145)]
    objects = [("ant", number, *corner) for number, corner in enumerate(corners, 1)]
    image = render_objects([*objects, ("bee", 9, 2000, 500)], (2160, 3840), side=15)
    detector = create_detector(FakeSearchEngine(), image, (100, 1000, 115, 1015))
    boxes = sorted(each.mask.box for each in detector(DecodedFrame(0, image)))
    assert boxes == [(*corner, 15, 15) for corner in corners]


@pytest.mark.parametrize(("side", "penalty"), [(14, 0.1 * np.log(4)), (40, 0)])
def test_size_lowers_the_score_only_for_a_tiny_example(fake_models, side, penalty):
    example, double = (render_objects([("ant", 1, 8, 8)], side=n) for n in (side, 2 * side))
    detector = create_detector(FakeSearchEngine(), example, (8, 8, 8 + side, 8 + side))
    [detection] = detector(DecodedFrame(0, double))
    assert detection.score == pytest.approx(1 - penalty, abs=0.03)


def test_object_that_fills_the_frame_is_an_example_and_is_found(fake_models):
    full = render_objects([("ant", 1, 0, 0)], side=160)
    small = render_objects([("ant", 1, 30, 30)])
    for example, box in (full, (0, 0, 160, 96)), (small, (30, 30, 50, 50)):
        mask = Mask.from_array(example[..., 2] > 0)
        detector = create_detector(FakeSearchEngine(), example, box, mask=mask)
        for image, area in (full, 160 * 96), (small, 400):
            assert [each.mask.area for each in detector(DecodedFrame(0, image))] == [area]


def test_mask_of_two_touching_objects_is_split(fake_models):
    class MergingEngine(FakeSearchEngine):
        def predict_candidates(self, decoded_frame, query):
            """Merge all objects into one mask, unless a negative click separates them."""
            if all(label != NEGATIVE_LABEL for *_, label in query.points):
                decoded_frame = DecodedFrame(0, decoded_frame.pixels.clip(0, 1))
            else:
                query = query._replace(points=query.points[:2])
            return super().predict_candidates(decoded_frame, query)

    image = render_objects([("ant", 1, 40, 30), ("ant", 2, 60, 30)])
    detections = create_detector(MergingEngine(), image, (40, 30, 60, 50))(DecodedFrame(0, image))
    assert sorted(each.mask.box for each in detections) == [(40, 30, 20, 20), (60, 30, 20, 20)]


def test_background_omits_the_neighbors_of_a_similar_patch():
    features, is_example = np.tile([0.0, 1.0], (1, 9, 1)), np.arange(9)[None] == 0
    features[0, [0, 5]], features[0, [1, 4, 6]] = (1, 0), (0.28, 0.96)
    background = _select_background(features, is_example, features[is_example])
    assert background.tolist() == features[0, [1, 2, 3, 7, 8]].tolist()


def test_later_search_encodes_only_the_changed_patches(fake_models, monkeypatch):
    def search_frame(objects, memory):
        search = detector.create_search(DecodedFrame(0, render_objects(objects, size)), memory)
        boxes = sorted(each.mask.box[:2] for each in search.find_objects())
        patch_counts.append(sum(encoded_counts))
        encoded_counts.clear()
        return boxes

    def encode_tiles(self, *arguments):
        features = original(self, *arguments)
        encoded_counts.append(features[..., 0].size)
        return features

    size, still, memory = (240, 400), ("ant", 1, 10, 10), SearchMemory()
    detector = create_detector(FakeSearchEngine(), render_objects([still], size), (10, 10, 30, 30))
    original, encoded_counts, patch_counts = FeatureEncoder.encode_tiles, [], []
    monkeypatch.setattr(FeatureEncoder, "encode_tiles", encode_tiles)
    for _ in range(2):
        assert search_frame([still], memory) == [(10, 10)]
    for left in 200, 380:
        assert search_frame([still, ("ant", 2, left, 220)], memory) == [(10, 10), (left, 220)]
    assert patch_counts == [24 * 41, 0, 7**2, 2 * 7**2]


@pytest.mark.parametrize("side", [7, 10])
def test_tiles_cover_the_required_patches_within_the_limit(side):
    grid = PatchGrid(400, 300, 30, 40)
    is_required, is_covered = np.random.default_rng(0).random((30, 40)) < 0.01, np.zeros((30, 40))
    tiles = cover_patches(grid, is_required, side, 1200)
    for tile in tiles:
        is_covered[tile] = 1
    assert is_covered[is_required].all() and len(tiles) < is_required.sum()
    assert cover_patches(grid, is_required, side, len(tiles) * side**2 - 1) is None
