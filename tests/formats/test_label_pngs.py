"""Label PNGs in layouts other than one map per frame."""

import shutil

import datumaro
import numpy as np
import pytest
from formats_helpers import get_frame_masks, make_rectangle_mask, save_frames
from PIL import Image

from carq_cli.errors import CarqError
from carq_cli.formats import detect, png

LEFT, MIDDLE, RIGHT = (make_rectangle_mask(left, 4, 6, 6) for left in (0, 10, 20))


def save_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def save_object_files(directory, pattern, values=(255, 255)):
    """Save objects 1 and 2 in frames 0, 1 and 2."""
    for frame_index in range(3):
        for object_id, (mask, value) in enumerate(zip([LEFT, RIGHT], values, strict=True), 1):
            name = pattern.format(frame=frame_index, id=object_id)
            save_png(directory / name, mask.to_array() * np.uint8(value))
    return directory


def get_labels(video):
    class_names = {category.id: category.name for category in video.categories}
    return [
        {mask.box: class_names[video.tracks[id].category_id] for id, mask in frame.masks.items()}
        for frame in video.frames
    ]


@pytest.mark.parametrize(
    "pattern",
    [
        "{frame:05d}_object{id}.png",
        "obj_{id}_frame_{frame}.png",
        "object{id}/{frame:05d}.png",
        "{frame:05d}/instance-{id}.png",
        "walk/obj{id}/{frame:05d}.png",
    ],
)
def test_files_with_an_object_tag_are_joined_into_frames(pattern, tmp_path):
    (video,) = detect.read_videos(save_object_files(tmp_path / "masks", pattern))
    assert {f.index: f.masks for f in video.frames} == {i: {1: LEFT, 2: RIGHT} for i in range(3)}


def test_object_zero_is_kept_and_a_missing_file_is_an_absence(tmp_path):
    for name, mask in ("0_obj0", LEFT), ("0_obj1", RIGHT), ("1_obj1", RIGHT):
        save_png(tmp_path / f"{name}.png", mask.to_array() * np.uint8(255))
    assert get_frame_masks(detect.read_videos(tmp_path)[0]) == [{2: LEFT, 1: RIGHT}, {1: RIGHT}]


@pytest.mark.parametrize(
    ("pattern", "values"),
    [
        ("{frame:05d}_{id}.png", (255, 255)),
        ("cat{id}_{frame}.png", (1, 2)),
        ("cat{id}/{frame:05d}.png", (255, 255)),
        ("{id:03d}/{frame:05d}.png", (1, 2)),
        ("{frame:05d}/{id}.png", (255, 255)),
    ],
)
def test_an_ambiguous_layout_is_refused_with_the_expected_ones(pattern, values, tmp_path):
    with pytest.raises(CarqError, match=r"expected one PNG per frame.*00000_object1\.png"):
        detect.read_videos(save_object_files(tmp_path / "masks", pattern, values))


@pytest.mark.parametrize(("pattern", "count"), [("v{id}/{frame}.png", 2), ("v{id}_{frame}.png", 1)])
def test_images_with_the_same_names_resolve_the_ambiguity(pattern, count, tmp_path):
    masks = save_object_files(tmp_path / "masks", pattern)
    videos = detect.read_videos(masks, shutil.copytree(masks, tmp_path / "images"))
    assert (len(videos), sum(len(video.frames) for video in videos)) == (count, 6)


@pytest.mark.parametrize("has_soft_edge", [False, True])
def test_the_alpha_channel_of_a_cutout_is_one_object(has_soft_edge, tmp_path):
    masks = [
        make_rectangle_mask(2, 2, 20, 20),
        make_rectangle_mask(2, 2, 3, 3),
        make_rectangle_mask(2, 2, 1, 1),
    ]
    for index, mask in enumerate(masks):
        pixels = np.random.default_rng(index).integers(0, 256, (24, 32, 4), np.uint8)
        pixels[..., 3] = mask.to_array() * 255
        pixels[1, 2:5, 3] = 20 * has_soft_edge
        save_png(tmp_path / f"{index}.png", pixels)
    assert get_frame_masks(detect.read_videos(tmp_path)[0]) == [{1: mask} for mask in masks]


@pytest.mark.parametrize(
    ("tenth_name", "is_crowd"), [("melon", False), ("ignore", True), ("ignored", True)]
)
@pytest.mark.parametrize("subdirectory", ["", "0000"])
def test_labels_txt_decides_whether_mots_class_10_is_a_crowd(
    tenth_name, is_crowd, subdirectory, tmp_path
):
    pixels = LEFT.to_array() * np.uint16(10000) + RIGHT.to_array() * np.uint16(11002)
    save_png(tmp_path / "instances" / subdirectory / "000000.png", pixels)
    (tmp_path / "instances/labels.txt").write_text("\n".join([*"abcdefghi", tenth_name, "peach"]))
    (video,) = detect.read_videos(tmp_path)
    assert get_labels(video) == [{LEFT.box: tenth_name, RIGHT.box: "peach"}]
    assert video.tracks[10000].iscrowd == is_crowd


@pytest.mark.parametrize("text", ["", "\ufeff \r\n\n"])
@pytest.mark.parametrize("subdirectory", ["", "0000"])
def test_empty_labels_txt_beside_mots_pngs_is_rejected(text, subdirectory, tmp_path):
    save_png(tmp_path / "instances" / subdirectory / "0.png", LEFT.to_array() * np.uint16(1001))
    assert get_labels(detect.read_videos(tmp_path)[0]) == [{LEFT.box: "car"}]
    (tmp_path / "instances/labels.txt").write_text(text, encoding="utf-8")
    with pytest.raises(CarqError, match=r"labels\.txt: is empty; list one class name per line"):
        detect.read_videos(tmp_path)


@pytest.mark.parametrize("name", ["0.png", "gt.txt"])
def test_empty_labels_txt_beside_other_formats_is_rejected(name, tmp_path):
    directory, footage = tmp_path / "annotations", save_frames(tmp_path / "frames", 1)
    directory.mkdir()
    if name == "gt.txt":
        (source := directory / name).write_text("1,1,2,2,6,6,1,1,1\n")
    else:
        save_png((source := directory) / name, LEFT.to_array().astype(np.uint8))
    (directory / "labels.txt").write_text("cat\n")
    assert [c.name for c in detect.read_videos(source, footage)[0].categories] == ["cat"]
    (directory / "labels.txt").write_text("\n")
    with pytest.raises(CarqError, match=r"labels\.txt: is empty; list one class name per line"):
        detect.read_videos(source, footage)


def export_voc(directory, apply_colormap=True):
    """Export two cats and a dog in frames 0 and 1 of 3, with the library that CVAT uses."""
    masks = [
        datumaro.Mask(mask.to_array(), label=label)
        for mask, label in [(LEFT, 0), (MIDDLE, 0), (RIGHT, 1)]
    ]
    items = [datumaro.DatasetItem(f"frame_{i:06d}", annotations=masks) for i in range(2)]
    dataset = datumaro.Dataset.from_iterable(items, categories=["cat", "dog"])
    dataset.export(
        str(directory),
        "voc_instance_segmentation",
        label_map="source",
        apply_colormap=apply_colormap,
    )
    save_png(directory / "SegmentationClass/frame_000002.png", np.zeros((24, 32, 3), np.uint8))
    return directory


@pytest.mark.parametrize("source", ["", "SegmentationObject"])
@pytest.mark.parametrize("apply_colormap", [False, True])
def test_voc_class_and_instance_maps_are_one_set_of_labels(source, apply_colormap, tmp_path):
    directory = export_voc(tmp_path / "task", apply_colormap)
    videos = detect.read_videos(directory / source, save_frames(tmp_path / "frames", 3))
    expected = [{LEFT.box: "cat", MIDDLE.box: "cat", RIGHT.box: "dog"}]
    assert [get_labels(video) for video in videos] == [expected] * 2


def test_voc_colors_come_from_the_label_map(tmp_path):
    colors = np.array([[0, 0, 0], [48, 112, 32], [*png.PALETTE[3:6]]], np.uint8)
    save_png(tmp_path / "SegmentationClass/a.png", colors[LEFT.to_array() + 2 * RIGHT.to_array()])
    label_map = tmp_path / "labelmap.txt"
    label_map.write_text("# label:color_rgb:parts:actions\ncat:48,112,32::\ndog:128,0,0::\n")
    assert get_labels(detect.read_videos(tmp_path)[0]) == [{LEFT.box: "cat", RIGHT.box: "dog"}]
    label_map.write_text("cat:48,112,32::\n")
    with pytest.raises(CarqError, match="no class with the color 128,0,0"):
        detect.read_videos(tmp_path)
    label_map.write_text("cat:48,112,32::\ndog:48,112,32::\n")
    with pytest.raises(CarqError, match="cat and dog have the same color"):
        detect.read_videos(tmp_path)
