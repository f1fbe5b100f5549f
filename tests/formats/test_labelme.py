"""LabelMe's holes, embedded images and encodings, and COCO's equivalents."""

import base64
import json

import pytest
from formats_helpers import load_json, make_rectangle_mask, write_file, write_image

from carq_cli import formats
from carq_cli.annotations import Box
from carq_cli.errors import CarqError
from carq_cli.formats.export import export
from carq_cli.mask import subtract_mask


def create_square(label, left, top, side, **fields):
    right, bottom = left + side, top + side
    points = [[left, top], [right, top], [right, bottom], [left, bottom]]
    return {"label": label, "points": points, **fields}


def create_content(*shapes, **fields):
    return {"shapes": shapes, "imagePath": "a.png", "imageWidth": 32, "imageHeight": 24, **fields}


@pytest.mark.parametrize("shape_type", ["polygon", "rectangle"])
def test_background_cuts_a_hole_in_earlier_shapes(shape_type, tmp_path):
    hole = create_square("_background_", 4, 4, 6, shape_type=shape_type)
    content = create_content(create_square("ring", 2, 2, 10), hole, create_square("pin", 6, 6, 2))
    (video,) = formats.read(write_file(tmp_path / "a.json", content))
    ring = subtract_mask(make_rectangle_mask(2, 2, 10, 10), make_rectangle_mask(4, 4, 6, 6))
    assert (
        video.frames[0].masks == {1: ring, 2: make_rectangle_mask(6, 6, 2, 2)} and ring.area == 64
    )


def test_embedded_images_are_exported_with_those_on_disk(tmp_path):
    image_bytes = write_image(tmp_path / "frames/f0.png").read_bytes()
    for index in range(3):
        content = create_content(
            create_square("cat", 2, 2, 10, group_id=1),
            imageData=base64.b64encode(image_bytes).decode(),
            imageWidth=None,
        )
        write_file(tmp_path / f"frames/f{index}.json", content)
    export(tmp_path / "frames", "coco", tmp_path / "out")
    assert len(load_json(tmp_path / "out/coco.json")["images"]) == 3
    assert [file.read_bytes() for file in tmp_path.glob("out/**/*.png")] == [image_bytes] * 3


def test_truncated_file_is_not_skipped(tmp_path):
    content = create_content(create_square("cat", 2, 2, 10, shape_type="polygon"))
    write_file(tmp_path / "f1.json", content)
    write_file(tmp_path / "f2.json", json.dumps(content).partition('"imagePath"')[0])
    with pytest.raises(CarqError, match=r"f2\.json: .*truncated"):
        formats.read(tmp_path)


def test_damaged_image_data_is_refused(tmp_path):
    with pytest.raises(CarqError, match=r"a\.json: its `imageData` is not an image"):
        formats.read(write_file(tmp_path / "a.json", create_content(imageData="AAAA")))


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-16"])
def test_other_encodings_are_refused_with_the_fix(encoding, tmp_path):
    text = json.dumps(create_content(create_square("馬", 2, 2, 10)), ensure_ascii=False)
    (tmp_path / "a.json").write_text(text, encoding=encoding)
    with pytest.raises(CarqError, match=r"a\.json: .*save it as UTF-8"):
        formats.read(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        create_content(create_square(" ", 2, 2, 10)),
        {
            "images": [{"id": 1, "file_name": "a.png", "width": 32, "height": 24}],
            "categories": [{"id": 1, "name": ""}],
        },
    ],
)
def test_empty_class_name_is_refused(content, tmp_path):
    with pytest.raises(CarqError, match=r"a\.json: .*name .*is empty"):
        formats.read(write_file(tmp_path / "a.json", content))


def test_coco_without_sizes_keeps_negatives_and_boxes_of_degenerate_polygons(tmp_path):
    names = [write_image(tmp_path / name).name for name in ("a.png", "b.png")]
    content = {
        "images": [{"id": id, "file_name": name} for id, name in enumerate(names)],
        "annotations": [
            {"image_id": 0, "category_id": 1, "segmentation": [[1, 2]], "bbox": [1, 2, 3, 4]}
        ],
        "categories": [{"id": 1, "name": "cat"}],
    }
    videos = formats.read(write_file(tmp_path / "a.json", content))
    assert [video.frames[0].boxes for video in videos] == [{1: Box(1, 2, 4, 6)}, {}]
