"""One-to-one matching by the Hungarian method."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def match_pairs(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the one-to-one pairs with the highest sum of `gains` [R, C].

    Gains are not negative, and a pair with a gain of 0 is never returned. To match by IoU with a
    threshold, pass `ious * (ious >= threshold)`.
    """
    rows, columns = linear_sum_assignment(gains, maximize=True)
    is_matched = gains[rows, columns] > 0
    return rows[is_matched], columns[is_matched]
