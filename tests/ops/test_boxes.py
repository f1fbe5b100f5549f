"""Box operations and matching, against pycocotools and hand-computed values."""

import numpy as np
import torch
from pycocotools import mask as coco

from carq_cli.ops import boxes, numpy_boxes
from carq_cli.ops.matching import match_pairs

ROWS, COLUMNS = np.random.default_rng(0).uniform(1, 30, (2, 20, 4))
FIRST, SECOND = numpy_boxes.xywh_to_xyxy(ROWS)[:, None], numpy_boxes.xywh_to_xyxy(COLUMNS)


def test_iou_matches_pycocotools():
    expected = coco.iou(ROWS, COLUMNS, [False] * len(COLUMNS))
    np.testing.assert_allclose(numpy_boxes.compute_xywh_iou(ROWS, COLUMNS), expected)
    np.testing.assert_allclose(numpy_boxes.compute_box_iou(FIRST, SECOND), expected)
    tensor_ious = boxes.compute_box_iou(torch.from_numpy(FIRST), torch.from_numpy(SECOND))
    np.testing.assert_allclose(tensor_ious, expected)


def test_coverage_matches_pycocotools_crowd_iou():
    expected = coco.iou(ROWS, COLUMNS, [True] * len(COLUMNS))
    np.testing.assert_allclose(numpy_boxes.compute_box_coverage(FIRST, SECOND), expected)


def test_empty_box_has_no_iou_or_coverage():
    empty = [3, 3, 3, 3]
    assert numpy_boxes.compute_box_iou(empty, empty) == 0
    assert numpy_boxes.compute_box_coverage(empty, [0, 0, 9, 9]) == 0


def test_matching_maximizes_the_total_gain_and_omits_zero_gains():
    rows, columns = match_pairs(np.array([[0.9, 0.8, 0], [0.7, 0, 0], [0, 0, 0]]))
    assert (rows.tolist(), columns.tolist()) == ([0, 1], [1, 0])
