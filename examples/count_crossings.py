"""Plot the tracks in a CSV from `carq export --to csv`, and count those that cross a line.

pip install pandas
carq export carq-out/street --to csv -o tracks.csv
python examples/count_crossings.py tracks.csv --line 320 0 320 360 -o tracks.png
"""

import argparse

import numpy as np
import pandas as pd
from matplotlib.figure import Figure


def count_crossings(points: np.ndarray, start: np.ndarray, end: np.ndarray, margin: float):
    """Return how often the path `points` [N, 2] crosses the segment from `start` to `end`.

    The two counts are of crossings to the left and to the right, as seen from `start`. Points
    within `margin` pixels of the line are ignored, so an object that stands on it counts once.
    """
    length = np.linalg.norm(end - start)
    direction = (end - start) / length
    along, across = ((points - start) @ axis for axis in (direction, direction[::-1] * (-1, 1)))
    along, across = along[abs(across) > margin], across[abs(across) > margin]
    steps = np.flatnonzero(across[:-1] * across[1:] < 0)
    fractions = across[steps] / (across[steps] - across[steps + 1])
    intersections = along[steps] + fractions * (along[steps + 1] - along[steps])
    steps = steps[(intersections >= 0) & (intersections <= length)]
    return np.count_nonzero(across[steps] > 0), np.count_nonzero(across[steps] < 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="the CSV file")
    parser.add_argument(
        "--line", nargs=4, type=float, required=True, metavar=("X1", "Y1", "X2", "Y2")
    )
    parser.add_argument("--margin", type=float, default=2, help="in pixels (default: 2)")
    parser.add_argument("-o", "--output", default="tracks.png", help="the plot")
    arguments = parser.parse_args()
    start, end = line = np.reshape(arguments.line, (2, 2))
    if (start == end).all():
        parser.error("--line needs two different points")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="x (pixels)", ylabel="y (pixels)", aspect="equal")
    axes.invert_yaxis()
    axes.plot(*line.T, "k--")
    rows = []
    table = pd.read_csv(arguments.table)
    for (video, id, class_name), track in table.groupby(["video", "id", "class"], dropna=False):
        points = track[["x", "y"]].to_numpy()
        (curve,) = axes.plot(*points.T, marker="o", markevery=[-1])
        axes.annotate(f" {id}", points[-1], color=curve.get_color())
        rows.append((video, class_name, *count_crossings(points, start, end, arguments.margin)))
    figure.savefig(arguments.output)
    counts = pd.DataFrame(rows, columns=["video", "class", "to_left", "to_right"])
    print(counts.groupby(["video", "class"], as_index=False).sum().to_string(index=False))


if __name__ == "__main__":
    main()
