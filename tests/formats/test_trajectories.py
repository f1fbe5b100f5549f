"""`carq export --to csv`, as pandas reads it."""

import csv
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formats_helpers import make_random_video, make_rectangle_mask, make_street_video
from media_helpers import create_test_video, probe_frame_times
from skimage.measure import regionprops

import carq_cli
from carq_cli import formats
from carq_cli.annotations import AttributeRange, Box, Category, Frame, Track, Video
from carq_cli.formats import trajectories

HEADER = (
    "video,frame,time,id,class,score,x,y,area,left,top,width,height,angle,major_axis,minor_axis,"
    "speed"
)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export_table(*videos, **options):
    for index, video in enumerate(videos):
        formats.write("coco-video", video, Path("out", str(index)))
    return pd.read_csv(carq_cli.export("out", "csv", "tracks.csv", **options))


def make_moving_video(paths, times):
    """Return a video of 2×2 squares. `paths` has each one's (left, top), or None, per frame."""
    frames = [
        Frame(
            index,
            {id: make_rectangle_mask(*p[index], 2, 2) for id, p in enumerate(paths, 1) if p[index]},
            time,
        )
        for index, time in enumerate(times)
    ]
    tracks = {id: Track(id, 1) for id in range(1, len(paths) + 1)}
    return Video("clip", 32, 24, [Category(1, "fly")], tracks, frames)


def test_each_object_in_each_frame_has_a_row_with_its_region_properties():
    video = make_random_video(3, size=(24, 32))
    table = export_table(video)
    assert ",".join(table.columns) == HEADER
    assert table["area"].dtype == table["left"].dtype == np.int64
    objects = [(frame, id) for frame in video.frames for id in sorted(frame.masks)]
    names = {category.id: category.name for category in video.categories}
    for (frame, id), row in zip(objects, table.to_dict("records"), strict=True):
        (region,) = regionprops(frame.masks[id].to_array().astype(np.uint8))
        top, left, bottom, right = region.bbox
        track = video.tracks[id]
        expected = [video.name, frame.index, frame.time, id, names[track.category_id], track.score]
        expected += [*region.centroid[::-1], region.area, left, top, right - left, bottom - top]
        expected += [np.degrees(region.orientation), region.axis_major_length]
        assert [*row.values()][:-1] == pytest.approx(
            [*expected, region.axis_minor_length], abs=1e-4
        )


@pytest.mark.parametrize("rows_per_batch", [1, 3, 500])
def test_speed_uses_frame_times_and_is_empty_after_a_gap(rows_per_batch, monkeypatch):
    monkeypatch.setattr(trajectories, "_ROWS_PER_BATCH", rows_per_batch)
    first = [(0, 0), (3, 4), (6, 8), None, (9, 8), (10, 8), None]
    second = [None, (20, 0), None, None, (20, 2), (20, 4), (20, 10)]
    table = export_table(make_moving_video([first, second], [0, 0.1, 0.6, 0.7, 0.8, 1, 4]))
    speeds = table.fillna(-1).groupby("id")["speed"].apply(list)
    assert speeds.tolist() == [[-1, 50, 10, -1, 5], [-1, -1, 10, 2]]


def test_labels_without_times_take_them_from_the_video_file_or_have_none():
    video, warnings = make_moving_video([[(0, 0), (4, 0), (8, 0)]], [None] * 3), []
    table = export_table(video, on_warning=warnings.append)
    assert table[["time", "speed"]].isna().all(axis=None) and "no frame times" in warnings[0]
    options = "-c:v ffv1 -vf setpts=N*N -vsync passthrough"
    footage = create_test_video(Path("clip.mkv"), options, 3, "32x24")
    table = export_table(video, footage=footage)
    assert table["time"].tolist() == pytest.approx(probe_frame_times(footage))
    assert table["speed"].tolist()[1:] == pytest.approx([4 / 0.04, 4 / 0.12], abs=1e-4)


def test_a_box_has_a_center_and_a_speed_but_no_shape():
    video = make_moving_video([[(4, 6), None]], [0, 1])
    frames = [
        replace(video.frames[0], scores={1: 0.25}),
        Frame(1, {}, 1, boxes={1: Box(7, 6, 9, 8)}),
    ]
    table = export_table(replace(video, frames=frames)).fillna(-1)
    assert table[["score", "x", "y", "area", "left", "width", "speed"]].to_numpy().tolist() == [
        [0.25, 4.5, 6.5, 4, 4, 2, -1],
        [1, 7.5, 6.5, -1, 7, 2, 3],
    ]


def test_several_videos_share_one_file_and_its_attribute_columns(carq):
    video = make_moving_video([[(0, 0), (1, 0)]], [0, 1])
    ranges = (AttributeRange("occluded", 1, 1, "yes"),)
    tracks = {1: Track(1, 1, attributes={"sex": 'f, "adult"'}, attribute_ranges=ranges)}
    table = export_table(video, replace(video, tracks=tracks)).fillna("")
    assert table[["video", "speed", "occluded", "sex"]].to_numpy().tolist() == [
        ["clip", "", "", ""],
        ["clip", 1, "", ""],
        ["clip-2", "", "", 'f, "adult"'],
        ["clip-2", 1, "yes", 'f, "adult"'],
    ]
    assert carq("export", "out", "--to", "csv").out.strip() == "carq-export/tracks.csv"


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", 'a",=1', "a\r=1"])
def test_no_text_becomes_a_formula(text):
    video = make_moving_video([[(0, 0)]], [0])
    tracks = {1: Track(1, 1, attributes={text: text})}
    video = replace(video, name=text, categories=[Category(1, text)], tracks=tracks)
    (path,) = formats.write("csv", video, Path("table"))
    with path.open(newline="") as file:
        header, row = csv.reader(file)
    assert len(header) == len(row) == 18
    for cell in header[-1], row[0], row[4], row[-1]:
        assert cell.endswith(text) and cell[0] not in "=+-@\t\r"


def test_a_video_without_objects_has_only_the_header():
    table = export_table(make_street_video(), min_score=1)
    assert table.empty and ",".join(table.columns) == HEADER


def test_the_example_counts_crossings_in_each_direction(monkeypatch, capsys):
    paths = [
        [(2, 2), (14, 2), (16, 2), (14, 2), (28, 2)],  # hesitates on the line
        [(28, 6), (2, 6), None, (28, 6), (28, 6)],
        [(2, 20), (9, 20), (16, 20), (23, 20), (28, 20)],  # passes beyond the line's end
    ]
    export_table(make_moving_video(paths, range(5)))
    monkeypatch.setattr("sys.argv", ["", "tracks.csv", "--line", "15", "12", "15", "0"])
    runpy.run_path(Path(__file__).parents[2] / "examples/count_crossings.py", run_name="__main__")
    assert capsys.readouterr().out.splitlines()[1].split() == ["clip", "fly", "1", "2"]
    assert Path("tracks.png").stat().st_size
