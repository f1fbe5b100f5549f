"""Label files as users and other tools save them, and invalid files."""

import json
import random
import re
from contextlib import suppress

import pytest
from formats_helpers import (
    CATEGORIES,
    edit_json,
    get_frame_masks,
    load_json,
    make_rectangle_mask,
    make_street_video,
)
from PIL import Image

from carq_cli import formats
from carq_cli.errors import CarqError
from carq_cli.formats import coco_video, mots, panoptic
from carq_cli.formats.tables import read_table
from carq_cli.mask import decode_run_lengths, merge_masks

FORMAT_NAMES = ["coco-video", "coco", "panoptic", "cvat", "mots"]


def write_street(name, directory):
    formats.write(name, make_street_video(), directory)
    return directory / formats.WRITERS[name].output_name


def read_labels(path):
    (video,) = formats.read(path)
    return video.categories, video.tracks, get_frame_masks(video)


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_a_bom_crlf_and_blank_lines_change_nothing(name, tmp_path):
    path = write_street(name, tmp_path)
    expected = read_labels(path)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert read_labels(path) == expected


@pytest.mark.parametrize("name", FORMAT_NAMES[:4])
def test_a_newer_version_is_refused(name, tmp_path):
    path = write_street(name, tmp_path)
    path.write_bytes(path.read_bytes().replace(b'"format_version":3', b'"format_version":4'))
    with pytest.raises(CarqError, match="version 4 is newer"):
        read_labels(path)


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_corrupted_file_raises_only_carq_error(name, tmp_path):
    path, rng = write_street(name, tmp_path), random.Random(0)
    tokens = re.findall(rb"\w+|\W", path.read_bytes())
    word_indices = [i for i, token in enumerate(tokens) if token.isalnum()]
    replacements = [
        b"",
        b"-1",
        b"0",
        b"9" * 25,
        b"1e99",
        b"null",
        b"[]",
        b"nan",
        b"\xff",
        b"oo",
        b"../x",
    ]
    outcomes = set()
    for _ in range(120):
        damaged = tokens.copy()
        damaged[rng.choice(word_indices)] = rng.choice(replacements)
        path.write_bytes(b"".join(damaged))
        outcome = "refused"
        with suppress(CarqError):
            frames = [frame for video in formats.read(path) for frame in video.frames]
            outcome = all(mask.area > 0 for frame in frames for mask in frame.masks.values())
        outcomes.add(outcome)
    assert outcomes == {"refused", True}


def write_dataset(directory, segmentations, **video):
    content = {
        "videos": [{"id": 7, "width": 32, "height": 24, "file_names": ["a/0.jpg", "a/1.jpg"]}],
        "categories": [{"id": 0, "name": "dog"}],
        "annotations": [{"id": 0, "video_id": 7, "category_id": 0, "segmentations": segmentations}],
    }
    content["videos"][0] |= video
    (directory / "own.json").write_text(json.dumps(content))
    return directory / "own.json"


BOX = make_rectangle_mask(2, 3, 6, 4)
RUNS = {"size": [24, 32], "counts": decode_run_lengths(BOX.counts).tolist()}


@pytest.mark.parametrize("segmentation", [BOX.rle, RUNS, [[2, 3, 8, 3, 8, 7, 2, 7]]])
def test_polygons_and_both_rle_encodings_are_read(segmentation, tmp_path):
    (video,) = formats.read(write_dataset(tmp_path, [[], segmentation]))
    assert (video.name, video.frames[1].name, get_frame_masks(video)) == (
        "a",
        "a/1.jpg",
        [{}, {1: BOX}],
    )


@pytest.mark.parametrize(
    ("segmentations", "video", "message"),
    [
        ([None], {}, "1 segmentations for 2 frames"),
        ([None, None], {"length": 3}, "video 7: `length`"),
        ([None, None], {"id": 8}, "no video 7"),
        ([None, RUNS], {"width": 33}, "frame 1: the mask is 32×24, but the frame is 33×24"),
        ([None, {**RUNS, "counts": "55"}], {}, "frame 1: the run lengths"),
        ([None, None], {"width": 10**6, "height": 10**6}, "1000000×1000000"),
        ([], {"file_names": None, "length": 10**10}, "2,000,000"),
        ([None, None], {"file_names": ["a/0.jpg", "a/../../x.jpg"]}, "inside the dataset"),
        ([None, None], {"file_names": ["a/0.jpg", "/x.jpg"]}, "inside the dataset"),
    ],
)
def test_errors_name_the_file_and_the_entry(segmentations, video, message, tmp_path):
    with pytest.raises(CarqError, match=f"own.json: .*{message}"):
        formats.read(write_dataset(tmp_path, segmentations, **video))


def test_results_replace_a_datasets_tracks(tmp_path):
    videos = coco_video.read_videos_by_id(write_dataset(tmp_path, [RUNS, None]))
    results = [
        {"video_id": 7, "category_id": 0, "score": score, "segmentations": [None, BOX.rle]}
        for score in (0.2, 0.7)
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    video = coco_video.read_results(tmp_path / "results.json", videos)[7]
    assert [track.score for track in video.tracks.values()] == [0.2, 0.7]
    assert get_frame_masks(video) == [{}, {1: BOX, 2: BOX}]


@pytest.mark.parametrize("name", ["coco", "panoptic"])
def test_untracked_coco_images_are_stills(name, tmp_path):
    path = write_street(name, tmp_path)
    edit_json(path, lambda content: content.pop("video"))
    path.write_text(path.read_text().replace("track_id", "other"))
    found = [set(v.frames[0].masks.values()) for v in formats.read(path)]
    assert found == [set(own.values()) for own in get_frame_masks(make_street_video())]


def test_panoptic_results_nested_by_video_or_paired_by_position(tmp_path):
    formats.write("panoptic", make_street_video(), tmp_path / "pan_pred")
    frames = load_json(tmp_path / "pan_pred/panoptic.json")["annotations"]
    path, directory = tmp_path / "pred.json", tmp_path / "pan_pred"
    path.write_text(json.dumps({"annotations": [{"video_id": "panoptic", "annotations": frames}]}))
    (video,) = panoptic.read_panoptic(path, directory, categories=CATEGORIES)
    assert (video.name, get_frame_masks(video)) == (
        "panoptic",
        get_frame_masks(make_street_video()),
    )
    files = [f"panoptic/{frame.pop('file_name')}" for frame in frames]
    path.write_text(json.dumps({"annotations": frames}))
    videos = panoptic.read_panoptic(
        path, directory, lambda image: str(int(image) > 1), CATEGORIES, files
    )
    assert [get_frame_masks(video) for video in videos] == [
        get_frame_masks(make_street_video())[:1],
        get_frame_masks(make_street_video())[1:],
    ]


def test_a_panoptic_png_must_agree_with_its_json(tmp_path):
    path = write_street("panoptic", tmp_path)
    edit_json(path, lambda content: content["annotations"][1]["segments_info"].pop())
    with pytest.raises(CarqError, match=r"000001\.png: segment 2 is in the PNG but not the JSON"):
        read_labels(path)
    Image.new("RGB", (5, 5)).save(tmp_path / "panoptic/frame_000000.png")
    with pytest.raises(CarqError, match=r"000000\.png: is 5×5"):
        read_labels(path)


CVAT_EXPORT_XML = """<annotations><version>1.1</version>
<meta><job><labels><label><name>cat</name></label><label><name>R&amp;D</name></label></labels></job>
</meta>
<image id="1" name="frame_000001" width="32" height="24">
  <tag label="cat"/>
  <polygon label="cat" points="2.00,3.00;5,3;5,7;2,7" group_id="4"/>
  <mask label="cat" rle="0, 12" left="5" top="3" width="3" height="4" group_id="9">
    <attribute name="track_id">4</attribute></mask>
  <mask label="R&amp;D" rle="0, 2" left="0" top="0" width="2" height="1" group_id="4"/>
</image>
<image id="0" name="frame_000000" width="32" height="24">
  <mask label="cat" rle="1, 2, 1" left="30" top="0" width="2" height="2">
    <attribute name="track_id"></attribute></mask>
</image></annotations>"""


def test_cvat_corrections_are_read(tmp_path):
    (path := tmp_path / "annotations.xml").write_text(CVAT_EXPORT_XML)
    categories, tracks, masks = read_labels(path)
    assert [c.name for c in categories] == ["cat", "R&D"]
    assert {key: track.category_id for key, track in tracks.items()} == {4: 1, 5: 1, 6: 2}
    diagonal = merge_masks([make_rectangle_mask(31, 0, 1, 1), make_rectangle_mask(30, 1, 1, 1)])
    assert masks == [{5: diagonal}, {4: BOX, 6: make_rectangle_mask(0, 0, 2, 1)}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<annotations>", '<!DOCTYPE a [<!ENTITY x "y">]><annotations>', "DOCTYPE"),
        ("<tag", "<box", "frame_000001: a <box> has no `xtl`"),
        ("<tag", "<blob", "<blob> is not one of CVAT's shapes"),
        ("0, 12", "0, 13", "frame_000001: the run lengths"),
        ('width="3" height="4"', 'width="99999" height="99999"', "99999×99999"),
        ("frame_000000", "../x.jpg", "inside the dataset"),
        ("R&amp;D", "R&D", "not valid XML.*line 2"),
    ],
)
def test_invalid_cvat_xml_is_rejected(old, new, message, tmp_path):
    (path := tmp_path / "a.xml").write_text(CVAT_EXPORT_XML.replace(old, new))
    with pytest.raises(CarqError, match=message):
        read_labels(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"1 2001 2 24 32 {BOX.counts}", "id 2001 appears twice in frame 1"),
        (f"0 2002 2 24 32 {BOX.counts}", "frame 0 is outside"),
        (f"3 2002 2 24 32 {BOX.counts}", "frame 3 is outside"),
        (f"2 2002 2 32 24 {BOX.counts}", "the mask is 24×32"),
        ("1,2,3,4,5,6,1,-1,-1,-1", "expected `frame id class"),
    ],
)
def test_invalid_mots_lines_are_rejected(line, message, tmp_path):
    (path := tmp_path / "a.txt").write_text(f"1 2001 2 24 32 {BOX.counts}\n{line}\n")
    with pytest.raises(CarqError, match=f"a.txt: line 2: {message}"):
        mots.read_mots(path, first_frame_number=1, frame_count=2)


@pytest.mark.parametrize(
    "line", ["0,1,1,1,5,5", "1,1,1,1,5,5", "2,1,1,1,nan,5", "2,1,,1,5,5,1,-1", "2;1;1,5;1;5;5"]
)
def test_invalid_mot_lines_are_rejected(line, tmp_path):
    (path := tmp_path / "a.txt").write_text(f"1,1,1,1,5,5\n{line}\n")
    with pytest.raises(CarqError, match=r"a\.txt: line 2"):
        read_table(path)


@pytest.mark.parametrize("name", ["coco-video", "coco", "panoptic"])
def test_flags_may_be_written_as_floats(name, tmp_path):
    path = write_street(name, tmp_path)
    expected = read_labels(path)
    path.write_bytes(re.sub(rb'("(isthing|iscrowd)":\d)', rb"\1.0", path.read_bytes()))
    assert read_labels(path) == expected


def test_results_may_give_a_videos_id_as_text(tmp_path):
    videos = coco_video.read_videos_by_id(write_dataset(tmp_path, [RUNS, None]))
    result = {"video_id": "7", "category_id": 0, "segmentations": [None, BOX.rle]}
    (tmp_path / "results.json").write_text(json.dumps([result]))
    video = coco_video.read_results(tmp_path / "results.json", videos)[7]
    assert get_frame_masks(video) == [{}, {1: BOX}]


@pytest.mark.parametrize(
    ("value", "encoding", "message"),
    [
        ("NaN", "utf-8", "malformed.*line 3, at `NaN}`"),
        ("“1”", "utf-8", "malformed.*line 3, at `“1”}`"),
        ("1“", "utf-8", "malformed.*line 3, at `“}`"),
        ('"\\é"', "utf-8", "malformed.*line 3"),
        ("1", "utf-16", "not UTF-8"),
        ("NaN", "cp1252", "not UTF-8"),
    ],
)
def test_malformed_json_error_quotes_the_text(value, encoding, message, tmp_path):
    (path := tmp_path / "a.json").write_text(f'{{\n"name": "é",\n"score": {value}}}\n', encoding)
    with pytest.raises(CarqError, match=message):
        read_labels(path)


@pytest.mark.parametrize("other", ["cafe\u0301 car", "café\xa0car", " café car"])
def test_equivalent_unicode_class_names_are_merged(other, tmp_path):
    text = CVAT_EXPORT_XML.replace('<polygon label="cat"', f'<polygon label="{other}"')
    (path := tmp_path / "a.xml").write_text(re.sub(r"\bcat\b", "café car", text), "utf-8")
    categories, _, masks = read_labels(path)
    assert [c.name for c in categories] == ["café car", "R&D"] and masks[1][4] == BOX
