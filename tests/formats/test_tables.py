"""Tables of boxes: MOT, KITTI, VisDrone and CSV with a header."""

import pytest
from formats_helpers import make_rectangle_mask, save_frames, write_file

from carq_cli import datasets
from carq_cli.annotations import Box
from carq_cli.errors import CarqError
from carq_cli.formats import detect

BOX = Box(10, 4, 16, 12)
KITTI_3D = "2.0 1.8 4.4 -4.5 1.8 13.4 -2.1"


@pytest.fixture
def read_text(tmp_path):
    footage = save_frames(tmp_path / "frames", 8)

    def read_table_text(text, name="tracks.csv"):
        (tmp_path / name).write_text(text)
        return detect.read_videos(tmp_path / name, footage)[0]

    return read_table_text


def list_objects(video):
    names = {category.id: category.name for category in video.categories}
    return [
        (frame.index, names[video.tracks[id].category_id], box, video.tracks[id].iscrowd)
        for frame in video.frames
        for id, box in frame.boxes.items()
    ]


@pytest.mark.parametrize(
    "text",
    [
        "1,7,11,5,6,8",
        "1 7 11 5 6 8",
        "1;7;11,0;5;6;8;0,5",
        "1,7,11,5,6,8,1,-4.5,5.25,0",
        "Tracks of camera 2\nfps,25\n# version: 3\n\n1,7,11,5,6,8,0.5,-1,-1,-1\n# end",
        "frame,track_id,x1,y1,x2,y2\n1,7,10,4,16,12",
        "frame,id,x,y,w,h\n0,7,10,4,6,8",
        "# Frame, ID, bb_left, bb_top, bb_width, bb_height, conf, x, y, z\n1,7,11,5,6,8,1,-1,-1,-1",
        'frame,id,left,top,width,height,conf,note\n1,7,11,5,6,8,0.75,"seen, twice"',
        "note;height;width;top;left;id;frame\nchecked;8;6,0;5;11;7;1",
        "frame\tid\tx_center\ty_center\twidth\theight\n1\t7\t13\t8\t6\t8",
        "color,frame,id,x,y,w,h\n#ff0000,1,7,11,5,6,8\n# end",
        ",frame,width,height,xmin,ymin,xmax,ymax,id\n0,1,32,24,10,4,16,12,7",
    ],
)
def test_layouts_and_headers_give_the_same_box(read_text, text):
    video = read_text(text)
    assert list_objects(video) == [(0, "pedestrian", BOX, False)]
    assert list(video.tracks) == [7]


def test_reads_supervision_csv_sink(read_text):
    video = read_text(
        "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_index\n"
        "10.0,4.0,16.0,12.0,2,0.9,5,car,1\n10.0,4.0,16.0,12.0,0,,,person,2\n"
    )
    assert list_objects(video) == [(1, "car", BOX, False), (2, "person", BOX, False)]
    assert (video.tracks[5].category_id, video.tracks[5].score) == (2, 0.9)


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("cls", "2.0", "class 2"),
        ("class_id", "0", "class 0"),
        ("class,name", "2,car", "car"),
        ("class,name", "cow,Daisy", "cow"),
    ],
)
def test_reads_class_columns(read_text, columns, cells, expected):
    video = read_text(f"frame,x1,y1,x2,y2,{columns}\n0,10,4,16,12,{cells}")
    assert list_objects(video) == [(0, expected, BOX, False)]


def test_reads_kitti_tracking(read_text):
    video = read_text(
        f"0 0 Car 0 0 -1.7 10 4 16 12 {KITTI_3D}\n1 -1 DontCare -1 -1 -10 10 4 16 12 {KITTI_3D}\n"
    )
    assert list_objects(video) == [(0, "Car", BOX, False), (1, "DontCare", BOX, True)]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("0,0,0,0", "1,4,0,2", [("ignored region", True), ("car", False)]),
        ("0.9,0,-1,-1", "0.8,2,-1,-1", [("class 0", False), ("class 2", False)]),
        ("1,1,0.5", "0,7,1", [("pedestrian", False), ("static person", True)]),
        ("1,0,-1", "1,2,-1", [("class 0", False), ("class 2", False)]),
        ("1,-1,-1,-1", "0,-1,-1,-1", [("pedestrian", False), ("pedestrian", True)]),
        ("0.5,-1,-1,-1", "0,-1,-1,-1", [("pedestrian", False), ("pedestrian", False)]),
    ],
)
@pytest.mark.parametrize("name", ["gt.txt", "other.txt"])
def test_trailing_columns_give_class_and_crowd_flag(read_text, name, first, second, expected):
    video = read_text(f"1,1,11,5,6,8,{first}\n1,2,11,5,6,8,{second}\n", name)
    assert [(label, is_crowd) for _, label, _, is_crowd in list_objects(video)] == expected


@pytest.mark.parametrize("name", ["mot.txt", "mots.txt", "other.txt"])
def test_labelled_frames_do_not_depend_on_the_file_name(read_text, name):
    counts = make_rectangle_mask(1, 1, 4, 4).counts
    masks = "".join(f"{frame} 2001 2 24 32 {counts}\n" for frame in (3, 4, 6))
    boxes = "".join(f"{frame},1,11,5,6,8\n" for frame in (4, 5, 7))
    for text in masks, boxes:
        assert [frame.index for frame in read_text(text, name).frames] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("row_indices", "expected_indices"),
    [([3, 4, 6], [3, 4, 5, 6]), ([1, 3, 7], [1, 3, 5, 7]), ([0, 2], [0, 1, 2]), ([5], [5])],
)
def test_mots_text_has_the_same_labelled_frames_under_any_name(
    row_indices, expected_indices, tmp_path
):
    counts = make_rectangle_mask(1, 1, 4, 4).counts
    text = "".join(f"{index} 2001 2 24 32 {counts}\n" for index in row_indices)
    for name in "mots.txt", "mot.txt", "gt.txt", "gt/gt.txt", "0001.txt", "A.TXT", "a.csv":
        path = write_file(tmp_path / name, text)
        for (video,) in detect.read_videos(path), datasets.load(str(path)).videos:
            assert [frame.index for frame in video.frames if frame.labelled] == expected_indices


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# no detections\n", "is empty"),
        ("Tracks of camera 2\n", "line 1: is no row of boxes; expected MOT's"),
        ("frame,id,a,b,c,d\n1,1,2,2,4,4", "line 1: names no box columns; expected MOT's"),
        ("# frame,id,a,b,c,d\n1,1,2,2,4,4", "line 1: names no box columns"),
        ("1,1,car,2,2,4,4", "line 1: has an unknown layout, with the text 'car'; expected MOT's"),
        ("1,1,2,2,4,4,1,1,1,1,1,1", "line 1: has an unknown layout"),
        ("1,1,2,2,4,4,1,0.5", "column 8 is not a class id"),
        ("1,1.5,2,2,4,4", "line 1: column 2 is '1.5', not an integer"),
        ("1,1,2,2,4,4,1\n2,1,2,2,4,4", "line 2: has 6 columns"),
        ("id,x1,y1,x2,y2\n1,2,2,4,4", "no column `frame`"),
        ("frame,fish_id,x,y,w,h\n1,1,2,2,4,4", "name the column 'fish_id' `id`"),
        ("frame,id,id,x,y,w,h\n1,1,2,2,2,4,4", "two columns 'id'"),
        ("frame,id,x,y,w,h\n1,1,2,5,2,4,4", "line 2: has 7 columns"),
        ("frame,id,x1,y1,x2,y2\n1,1,9,9,4,4", "line 2: the corner"),
        ("frame,id,cx,cy,w,h\n1,1,0.5,0.5,0.2,0.2", "expected pixels"),
        ("video,frame,x,y,w,h\na,1,2,2,4,4\nb,1,2,2,4,4", "one file per video"),
        ("frame,x,y,w,h,label\n1,2,2,4,4,car\n2,2,2,4,4,", "line 3: the class name is empty"),
        ('frame,x,y,w,h,note\n1,2,2,4,4,"open\n2,2,2,4,4,', "unexpected end of data"),
    ],
)
def test_invalid_or_ambiguous_table_is_rejected(read_text, text, message):
    with pytest.raises(CarqError, match=rf"tracks\.csv: .*{message}"):
        read_text(text)
