import pytest

from carq_cli.annotations import Category
from carq_cli.classes import find_categories, map_classes


def parse_categories(names):
    """Return a category for each of the comma-separated `names`. A ~ prefix marks stuff."""
    return tuple(Category(i, n.lstrip("~"), n[0] != "~") for i, n in enumerate(names.split(",")))


@pytest.mark.parametrize(
    ("source_names", "target_names", "expected"),
    [
        ("person,motorcycle,frisbee", "flying_disc,Motorbike,pedestrian", {0: 2, 1: 1, 2: 0}),
        ("car,bus,truck,bear", "Vehical,Giant_panda", {0: 0, 1: 0, 2: 0}),
        ("car,truck", "vehicle,sedan,truck", {0: 1, 1: 2}),
        ("chair,couch", "sofa,chair_or_seat", {0: 1, 1: 0}),
        ("~sky,~pavement,~tree", "~vegetation,~sky-other-merged,~sidewalk", {0: 1, 1: 2, 2: 0}),
        ("~wall", "~wall-brick,~wall-other-merged", {0: 1}),
        ("cafe\u0301 table", "Café_table", {0: 0}),
        ("~door,bench", "door,~bench", {1: 1}),
        ("mouse,keyboard", "mouse,rabbit", {}),
        ("mouse,keyboard", "keyboard,mouse", {0: 1, 1: 0}),
        ("person,pedestrian", "pedestrian,person", {0: 1, 1: 0}),
        ("potted plant,dining table,tv", "tvmonitor,diningtable,pottedplant", {0: 2, 1: 1, 2: 0}),
        ("diningtable", "table", {0: 0}),
        ("Sky_Other", "sky,sky-other", {0: 1}),
    ],
)
def test_classes_map_by_name_then_synonym_then_fallback(source_names, target_names, expected):
    assert map_classes(parse_categories(source_names), parse_categories(target_names)) == expected


def test_exact_name_matches_before_a_synonym():
    person, people, ball = Category(1, "person"), Category(2, "People"), Category(3, "sports ball")
    assert find_categories("people", [person, ball]) == [person]
    assert find_categories("people", [person, people]) == [people]
    assert find_categories(" Sports_Ball", [person, ball]) == [ball]
    assert find_categories("apple", [person, ball]) == []
