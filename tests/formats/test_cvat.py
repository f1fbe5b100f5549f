"""Reading CVAT's exports, and carq's CVAT files after a round trip through Datumaro."""

import json
import zipfile
from dataclasses import replace
from itertools import chain
from xml.etree import ElementTree

import datumaro
import numpy as np
import pytest
from formats_helpers import get_frame_masks, make_rectangle_mask, make_street_video, save_frames
from media_helpers import run_ffmpeg
from PIL import Image

from carq_cli import formats
from carq_cli.annotations import Box, Frame, Point
from carq_cli.errors import CarqError
from carq_cli.formats import detect

SIZE_XML = "<original_size><width>32</width><height>24</height></original_size>"


def format_square_points(left, side=4):
    return f'points="{left},2;{left + side},2;{left + side},{2 + side};{left},{2 + side}"'


def format_polygon(frame, left, outside=0, keyframe=1):
    points = format_square_points(left)
    return f'<polygon frame="{frame}" keyframe="{keyframe}" outside="{outside}" {points}/>'


def format_track(*shapes, id=0, extra_xml=""):
    return f'<track id="{id}" label="box" {extra_xml}>{"".join(shapes)}</track>'


def format_image(id, *lefts, extra_xml="", shape=""):
    shapes = "".join(
        f'<polygon label="box" {format_square_points(left)} {shape}/>' for left in lefts
    )
    attributes = f'id="{id}" name="frame_{id:06d}" width="32" height="24" {extra_xml}'
    return f"<image {attributes}>{shapes}</image>"


def format_task(size, extra_xml="", name="yard"):
    fields = f"<name>{name}</name><size>{size}</size><mode>interpolation</mode>"
    return f"<task>{fields}{SIZE_XML}{extra_xml}</task>"


@pytest.fixture
def read_cvat_xml(tmp_path):
    def write_and_read(meta, *body, **options):
        path = tmp_path / "annotations.xml"
        path.write_text(f"<annotations><meta>{meta}</meta>{''.join(body)}</annotations>")
        return detect.read_videos(path, **options)

    return write_and_read


def get_left_edges(video):
    return {f.index: {id: mask.box[0] for id, mask in f.masks.items()} for f in video.frames}


def test_key_frames_are_interpolated_until_outside_and_carried_to_the_end(read_cvat_xml):
    (video,) = read_cvat_xml(
        format_task(7),
        format_track(
            format_polygon(0, 0),
            format_polygon(2, 8),
            format_polygon(3, 8, outside=1),
            format_polygon(5, 1),
            id=3,
        ),
    )
    assert get_left_edges(video) == {
        0: {3: 0},
        1: {3: 4},
        2: {3: 8},
        3: {},
        4: {},
        5: {3: 1},
        6: {3: 1},
    }


def test_frames_interpolated_by_cvat_are_read_unchanged(read_cvat_xml):
    (video,) = read_cvat_xml(
        format_task(9),
        format_track(
            format_polygon(0, 0), format_polygon(1, 7, keyframe=0), format_polygon(2, 8), id=1
        ),
    )
    assert get_left_edges(video) == {0: {1: 0}, 1: {1: 7}, 2: {1: 8}}


@pytest.mark.parametrize(("meta", "keyframe"), [("", 0), ("<dumped>2020</dumped>", 1)])
def test_a_deleted_frame_is_unlabelled_and_a_frame_after_outside_is_empty(
    read_cvat_xml, meta, keyframe
):
    shapes = (
        format_polygon(0, 0),
        format_polygon(1, 1, keyframe=keyframe),
        format_polygon(3, 3),
        format_polygon(4, 3, outside=1),
        format_polygon(6, 6),
    )
    (video,) = read_cvat_xml(
        format_task(7) + meta, format_track(*shapes, format_polygon(7, 6, outside=1), id=1)
    )
    assert get_left_edges(video) == {0: {1: 0}, 1: {1: 1}, 3: {1: 3}, 4: {}, 5: {}, 6: {1: 6}}


def test_a_rotation_is_interpolated_by_the_shortest_angle(read_cvat_xml):
    box = '<box frame="{}" xtl="10" ytl="10" xbr="20" ybr="12" rotation="{}"/>'
    (video,) = read_cvat_xml(
        format_task(3), format_track(box.format(0, 350), box.format(2, 10), id=1)
    )
    assert video.frames[1].boxes[1] == pytest.approx(Box(10, 10, 20, 12))


def test_attributes_of_a_track_apply_to_its_shapes(read_cvat_xml):
    (video,) = read_cvat_xml(
        format_task(1),
        format_track('<attribute name="track_id">7</attribute>', format_polygon(0, 0)),
    )
    assert get_left_edges(video) == {0: {7: 0}}


def test_a_rotated_box_in_cvat_coco_becomes_its_bounding_box(tmp_path):
    annotation = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 10, 2]}
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 32, "height": 24}],
        "categories": [{"id": 1, "name": "boat"}],
        "annotations": [annotation | {"attributes": {"occluded": False, "rotation": 90.0}}],
    }
    (path := tmp_path / "instances_default.json").write_text(json.dumps(document))
    assert detect.read_videos(path)[0].frames[0].boxes[1] == pytest.approx(Box(14, 6, 16, 16))


def test_polygons_with_different_vertex_counts_are_interpolated(read_cvat_xml):
    extra_xml = format_polygon(2, 8).replace("8,2;", "8,2;10,2;")
    (video,) = read_cvat_xml(format_task(3), format_track(format_polygon(0, 0), extra_xml, id=1))
    assert video.frames[1].masks == {1: make_rectangle_mask(4, 2, 4, 4)}


def test_box_and_point_tracks_follow_the_task_start_and_step(read_cvat_xml):
    span = "<start_frame>10</start_frame><frame_filter>step=5</frame_filter>"
    boxes = (f'<box frame="{f}" xtl="{x}" ytl="1" xbr="9" ybr="5"/>' for f, x in [(10, 0), (20, 4)])
    clicks = format_track('<points frame="20" points="1,2;3,4"/>', id=2)
    (video,) = read_cvat_xml(format_task(3, span), format_track(*boxes, id=1), clicks)
    assert {f.index: f.boxes[1].left for f in video.frames} == {10: 0, 15: 2, 20: 4}
    assert video.frames[2].points == {2: (Point(1, 2), Point(3, 4))} and not any(
        get_frame_masks(video)
    )


def test_group_id_takes_precedence_over_the_cvat_track_number(read_cvat_xml):
    (video,) = read_cvat_xml(
        format_task(1),
        format_track(format_polygon(0, 0), id=1),
        format_track(format_polygon(0, 8), id=2, extra_xml='group_id="1"'),
    )
    assert get_left_edges(video) == {0: {1: 8, 2: 0}}
    assert [id for id, track in video.tracks.items() if track.anonymous] == [2]


def test_an_unclosed_shape_in_a_cvat_export_is_not_extended(read_cvat_xml):
    (video,) = read_cvat_xml(
        format_task(3) + "<dumped>2020</dumped>", format_track(format_polygon(1, 0), id=1)
    )
    assert get_left_edges(video) == {1: {1: 0}}


def test_ellipses_and_boxes_are_rotated(read_cvat_xml):
    shapes = (
        '<ellipse label="a" cx="16" cy="12" rx="10" ry="5" rotation="90"/>'
        '<box label="a" xtl="10" ytl="10" xbr="20" ybr="12" rotation="90"/></image>'
    )
    (video,) = read_cvat_xml(format_task(1), format_image(0).replace("</image>", shapes))
    assert video.frames[0].masks[1].box == (11, 2, 10, 20)
    assert video.frames[0].boxes[2] == pytest.approx(Box(14, 6, 16, 16))


@pytest.mark.parametrize("first", [2, 0])
@pytest.mark.parametrize("as_tracks", [False, True])
def test_each_task_of_a_project_is_a_video_counted_from_its_own_start(
    read_cvat_xml, first, as_tracks
):
    tasks = format_task(2, "<id>7</id>", "north") + format_task(2, "<id>8</id>", "south")
    body = []
    for id, start, left in (7, 0, 0), (8, first, 9):
        attributes = f'task_id="{id}"'
        if as_tracks:
            body.append(
                format_track(format_polygon(start, left), extra_xml=f'{attributes} group_id="1"')
            )
        else:
            body += [
                format_image(start + i, left, extra_xml=attributes, shape='group_id="1"')
                for i in (0, 1)
            ]
    videos = read_cvat_xml(f"<project><tasks>{tasks}</tasks></project>", *body)
    assert {video.name: get_left_edges(video) for video in videos} == {
        "north": {0: {1: 0}, 1: {1: 0}},
        "south": {0: {1: 9}, 1: {1: 9}},
    }


def test_shapes_without_ids_are_linked_by_overlap_with_a_warning(read_cvat_xml):
    warnings = []
    (video,) = read_cvat_xml(
        format_task(3),
        format_image(0, 0, 20),
        format_image(1, 21, 1),
        format_image(2, 10),
        on_warning=warnings.append,
    )
    assert get_left_edges(video) == {0: {1: 0, 2: 20}, 1: {2: 21, 1: 1}, 2: {3: 10}}
    assert "CVAT for video" in warnings[0]


@pytest.mark.parametrize(
    ("drawn", "labelled"),
    [([0, 5, 10], [0, 5, 10]), ([3, 4, 6], [3, 4, 5, 6]), ([0, 1, 11], [0, 1, 11])],
)
def test_unlabelled_frames_are_dropped(read_cvat_xml, drawn, labelled):
    images = (format_image(i, *[0] * (i in drawn), shape='group_id="1"') for i in range(12))
    assert list(get_left_edges(read_cvat_xml(format_task(12), *images)[0])) == labelled


def test_a_tag_marks_a_frame_as_empty_on_purpose(read_cvat_xml):
    tagged = format_image(2).replace("</image>", '<tag label="box"/></image>')
    assert get_left_edges(
        read_cvat_xml(format_task(3), format_image(0, 0), format_image(1), tagged)[0]
    ) == {0: {1: 0}, 2: {}}


def test_images_of_mixed_sizes_are_stills(read_cvat_xml):
    tall = format_image(1, 0).replace('width="32"', 'width="20"').replace("frame_000001", "b.jpg")
    videos = read_cvat_xml(
        format_task(2), format_image(0, 0).replace("frame_000000", "a.jpg"), tall
    )
    assert [(video.name, video.width) for video in videos] == [("a", 32), ("b", 20)]


def test_excessive_interpolation_is_rejected(read_cvat_xml):
    with pytest.raises(CarqError, match="too many frames"):
        read_cvat_xml(format_task(2_000_000), format_track(format_polygon(0, 0)))


def test_a_zip_supplies_its_frame_images(read_cvat_xml, tmp_path):
    read_cvat_xml(format_task(2), format_track(format_polygon(0, 0), id=1))
    with zipfile.ZipFile(tmp_path / "task.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "annotations.xml", "annotations.xml")
        for index, file in enumerate(sorted(save_frames(tmp_path / "frames", 2).iterdir())):
            archive.write(file, f"images/frame_{index:06d}.PNG")
    (video,) = detect.read_videos(tmp_path / "task.zip")
    assert [np.mean(Image.open(video.source / f.name)) for f in video.frames] == [0, 40]


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("../a.xml", 1, "inside"), ("/a.xml", 1, "inside"), ("a.xml", 30 << 20, "would unpack to")],
)
def test_a_zip_with_an_outside_path_or_excessive_size_is_rejected(name, size, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(CarqError, match=rf"a\.zip: .*{message}"):
        detect.read_videos(tmp_path / "a.zip")


def test_an_error_in_a_zip_names_the_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("annotations.xml", "<annotations>")
    with pytest.raises(CarqError, match=r"a\.zip.annotations\.xml: not valid XML"):
        detect.read_videos(tmp_path / "a.zip")


def round_trip_through_datumaro(path, directory):
    """Re-export `path` as CVAT would, without carq's header or the shapes' attributes."""
    for element in ElementTree.parse(path).iterfind("image"):
        (path.parent / "images").mkdir(exist_ok=True)
        (path.parent / "images" / element.get("name")).touch()
    dataset = datumaro.Dataset.import_from(str(path), "cvat")
    for annotation in chain.from_iterable(item.annotations for item in dataset):
        for name in "stuff", "score":
            annotation.attributes.pop(name, None)
    dataset.export(str(directory), "cvat")
    (restored,) = directory.glob("*.xml")
    assert "<carq>" not in restored.read_text()
    return restored


@pytest.mark.parametrize("name", ["cvat", "cvat-video"])
@pytest.mark.parametrize("frames", [slice(0, 9), slice(0, 9, 3), slice(2, 7, 2)])
def test_ids_stuff_strides_and_spans_survive_datumaro(name, frames, tmp_path):
    video, ids = make_street_video(12), {1: 40, 2: 7, 3: 9}
    video = replace(
        video,
        tracks={
            ids[id]: replace(format_track, id=ids[id]) for id, format_track in video.tracks.items()
        },
        frames=[
            Frame(f.index, {ids[id]: mask for id, mask in f.masks.items()})
            for f in video.frames[frames]
        ],
        source=save_frames(tmp_path / "frames", 12),
    )
    formats.write(name, video, tmp_path / "out")
    written_path = tmp_path / "out" / formats.WRITERS[name].output_name
    for path in written_path, round_trip_through_datumaro(written_path, tmp_path / "back"):
        (restored,) = detect.read_videos(path, video.source)
        assert {f.index: f.masks for f in restored.frames} == {
            f.index: f.masks for f in video.frames
        }
        assert [c.name for c in restored.categories if not c.isthing] == ["sky"]


def test_a_strided_track_closes_on_its_stride(tmp_path):
    video = replace(make_street_video(7), source=save_frames(tmp_path / "frames", 7))
    formats.write("cvat-video", replace(video, frames=video.frames[1:5:2]), tmp_path)
    root = ElementTree.parse(tmp_path / "cvat-video.xml")
    closed = {
        t.get("label"): t.find("*[@outside='1']").get("frame") for t in root.iterfind("track")
    }
    assert closed == {"person": "5", "car": "3", "sky": "5"}


def test_frames_interpolated_between_uploaded_frames_are_unlabelled(read_cvat_xml):
    shapes = (format_polygon(i, 0, keyframe=int(i % 2 == 0)) for i in range(8))
    (video,) = read_cvat_xml(
        format_task(8), format_track(*shapes, extra_xml='group_id="1" source="file"')
    )
    assert list(get_left_edges(video)) == [0, 2, 4, 6]


@pytest.mark.parametrize("name", ["cvat", "cvat-video"])
def test_non_square_pixels_survive_a_round_trip(name, tmp_path):
    clip = tmp_path / "wide.mp4"
    source = ["-f", "lavfi", "-i", "color=size=16x24,setsar=2", "-frames:v", "2"]
    run_ffmpeg(*source, clip)
    (stored := tmp_path / "stored").mkdir()
    run_ffmpeg("-i", clip, stored / "%d.png")
    frames = [Frame(index, {1: make_rectangle_mask(8, 2, 12, 4)}) for index in range(2)]
    video = replace(make_street_video(), frames=frames, source=clip)
    formats.write(name, video, tmp_path / "out")
    written_path = tmp_path / "out" / formats.WRITERS[name].output_name
    restored = round_trip_through_datumaro(written_path, tmp_path / "back")
    assert (
        get_frame_masks(detect.read_videos(restored, stored)[0])
        == [{1: make_rectangle_mask(4, 2, 6, 4, (24, 16))}] * 2
    )
    assert get_frame_masks(detect.read_videos(restored, clip)[0]) == get_frame_masks(video)
    assert get_frame_masks(detect.read_videos(written_path)[0]) == get_frame_masks(video)


@pytest.mark.parametrize(("others", "confirmed"), [("file", [set(), {4}]), ("manual", [set()] * 2)])
def test_a_correction_of_uploaded_shapes_is_confirmed(read_cvat_xml, others, confirmed):
    sources = enumerate([others, "semi-auto"])
    (video,) = read_cvat_xml(
        format_task(2),
        *(format_image(i, 0, shape=f'group_id="4" source="{s}"') for i, s in sources),
    )
    assert [frame.confirmed for frame in video.frames] == confirmed
