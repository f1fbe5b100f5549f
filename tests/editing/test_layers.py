import random
from dataclasses import replace
from itertools import combinations

import msgspec
import numpy as np
import pytest
from editing_helpers import (
    HEIGHT,
    WIDTH,
    get_masks,
    make_box_mask,
    make_video,
    read_video,
    render_footage,
    save_result,
)

from carq_cli.annotations import Box, Frame, Point
from carq_cli.editing import (
    Result,
    Spreader,
    add,
    apply_labels,
    commands,
    confirm,
    delete,
    fix,
    lower_track,
    raise_track,
    refine,
    spread_mask,
)
from carq_cli.editing.layers import LayerOrder, get_whole_masks, list_layers
from carq_cli.errors import CarqError
from carq_cli.mask import Mask, subtract_mask
from carq_cli.prompts import Prompt

FRAME_COUNT = 5
PERSON, HELMET = make_box_mask(20, 4, 30, 40), make_box_mask(30, 6, 10, 8)
PERSON_BOX, HELMET_BOX = Box(20, 4, 50, 44), Box(30, 6, 40, 14)
VISIBLE_PERSON = subtract_mask(PERSON, HELMET)


class BoxSpreader(Spreader):
    """Draws a box as its rectangle, and predicts a prompt's mask unchanged in every frame."""

    def __init__(self, refined_masks=None):
        super().__init__()
        self.refined_masks = refined_masks

    def draw_mask(self, video, prompt):
        return make_box_mask(*map(int, prompt.box.xywh))

    def _track_prompt(self, video, prompt, indices):
        return (Frame(index, {prompt.id: prompt.mask}) for index in [prompt.frame, *indices])

    def refine_masks(self, video, draft):
        return (Frame(index, self.refined_masks) for index in draft)


def add_box(video, name, box):
    return add(video, name, Prompt(0, 2, box=box), BoxSpreader())


def make_rider_video():
    """Return a video with person 1 beneath helmet 2. Both are confirmed in frame 2 only."""
    video = add_box(make_video([{}] * FRAME_COUNT), "person", PERSON_BOX)
    return add_box(video, "helmet", HELMET_BOX)


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_helmet_drawn_on_a_person_is_on_top(is_confirmed):
    video = make_video([{1: PERSON}] * FRAME_COUNT)
    for index in range(FRAME_COUNT * is_confirmed):
        video = confirm(video, 1, index)
    added = add_box(video, "helmet", HELMET_BOX)
    assert get_masks(added) == [{1: VISIBLE_PERSON, 2: HELMET}] * FRAME_COUNT
    assert delete(added, 2).frames == video.frames


def test_person_drawn_under_a_helmet_keeps_it():
    video = add_box(make_video([{1: HELMET}] * FRAME_COUNT), "person", PERSON_BOX)
    assert get_masks(video) == [{1: HELMET, 2: VISIBLE_PERSON}] * FRAME_COUNT
    assert get_masks(delete(video, 1)) == [{2: PERSON}] * FRAME_COUNT


def test_predicted_mask_goes_beneath_a_small_object_on_its_outline():
    bag = make_box_mask(47, 20, 10, 10)
    video = add_box(make_video([{1: bag}] * FRAME_COUNT), "person", PERSON_BOX)
    assert get_masks(video, 1) == [bag] * FRAME_COUNT


@pytest.mark.parametrize("edit", ["fix", "spread", "labels"])
def test_correcting_the_person_keeps_the_helmet(edit):
    video, wider = make_rider_video(), make_box_mask(10, 4, 40, 40)
    if edit == "fix":
        video = fix(video, Prompt(1, 2, box=Box(10, 4, 50, 44)), BoxSpreader())
    elif edit == "spread":
        video = spread_mask(fix(video, Prompt(1, 2, wider), None), 1, 2, BoxSpreader())
    else:
        video = apply_labels(video, replace(video, frames=[Frame(2, {1: wider})]), BoxSpreader())
    assert get_masks(video) == [{1: subtract_mask(wider, HELMET), 2: HELMET}] * FRAME_COUNT


def test_labels_that_shrink_the_helmet_do_not_grow_the_listed_person():
    video, masks = make_rider_video(), {1: VISIBLE_PERSON, 2: make_box_mask(30, 6, 10, 4)}
    frame = apply_labels(video, replace(video, frames=[Frame(2, masks)]), None).frames[2]
    assert (frame.masks, frame.covered) == (masks, {1: masks[2]})


def test_refine_redraws_both_layers_and_keeps_the_hidden_pixels():
    person, helmet = make_box_mask(20, 4, 30, 42), make_box_mask(31, 6, 10, 8)
    refined_masks = {1: subtract_mask(person, helmet), 2: helmet}
    frame = refine(make_rider_video(), BoxSpreader(refined_masks)).frames[0]
    assert (frame.masks, frame.covered) == (refined_masks, {1: helmet})


@pytest.mark.parametrize("remainder", [{}, {2: make_box_mask(30, 6, 2, 2)}])
def test_refine_does_not_let_the_person_absorb_the_helmet(remainder):
    video = make_rider_video()
    assert refine(video, BoxSpreader({1: PERSON} | remainder)).frames == video.frames


def test_raise_and_lower_are_saved_and_persist_after_a_fix(carq, tmp_path):
    directory = save_result(make_rider_video(), tmp_path)
    assert "wholly covered" in carq("edit", directory, "--lower", "2").out
    assert get_masks(read_video(directory)) == [{1: PERSON}] * FRAME_COUNT
    fixed = fix(read_video(directory), Prompt(2, 0, HELMET), None)
    assert get_masks(fixed) == [{1: PERSON}] * FRAME_COUNT
    assert carq("edit", directory, "--raise", "2").status == 0
    assert get_masks(read_video(directory)) == get_masks(make_rider_video())


def test_object_drawn_on_a_raised_track_is_visible():
    video = add_box(raise_track(make_video([{1: PERSON}] * FRAME_COUNT), 1), "hat", HELMET_BOX)
    assert get_masks(video, 2) == [HELMET] * FRAME_COUNT


def test_positive_click_takes_pixels_from_a_confirmed_track():
    left, right = make_box_mask(0, 0, 20, 20), make_box_mask(20, 0, 20, 20)
    video, wider = confirm(make_video([{1: left, 2: right}]), 2, 0), make_box_mask(0, 0, 25, 20)
    for x, expected in (5, left), (22, wider):
        prompt = Prompt(1, 0, wider, points=(Point(x, 5),))
        assert get_masks(fix(video, prompt, None), 1) == [expected]


def test_rim_of_a_replaced_duplicate_is_hidden_until_it_is_uncovered():
    video = make_video([{1: make_box_mask(0, 0, 20, 20)}])
    added = add(video, "car", Prompt(0, 0, make_box_mask(1, 0, 20, 20)), None)
    assert get_masks(added, 1) == [None]
    assert delete(added, 2).frames == video.frames
    assert get_masks(lower_track(added, 2), 1) == get_masks(video, 1)


def test_track_that_covers_the_helmet_stays_above_the_person():
    branch = make_box_mask(0, 6, 34, 3)
    video = add(make_video([{1: HELMET}]), "branch", Prompt(0, 0, branch), None)
    video = add(video, "person", Prompt(0, 0, PERSON), None)
    assert get_masks(video, 2) == [branch]
    assert get_masks(delete(video, 2)) == [{1: HELMET, 3: VISIBLE_PERSON}]


class DenseLayers:
    """The layers of one frame as boolean arrays, with the order of each pair of tracks."""

    def __init__(self):
        self.pixels, self.layers, self.upper_by_pair = {}, {}, {}

    def is_nested(self, inner_id, outer_id):
        inner, outer = self.pixels[inner_id], self.pixels[outer_id]
        return (inner & outer).sum() / inner.sum() > max(0.5, inner.sum() / outer.sum() + 0.2)

    def paint_mask(self, id, pixels, owners):
        """Set the pixels of track `id`. `owners` is the frame's visible id at each pixel."""
        covering_ids = set(owners[self.pixels[id]].tolist()) if id in self.pixels else set()
        self.pixels[id] = pixels
        other_ids = self.pixels.keys() - {id}
        upper_ids = {
            other_id
            for other_id in other_ids
            if self.layers[other_id] > self.layers[id]
            or self.is_nested(other_id, id)
            or (other_id in covering_ids and not self.is_nested(id, other_id))
        }
        for other_id in other_ids:
            pair = frozenset((id, other_id))
            self.upper_by_pair[pair] = other_id if other_id in upper_ids else id
            # Transitivity may also put a track that overlaps a third one above the new mask.
            if (
                other_id not in upper_ids
                and any(
                    (self.pixels[other_id] & self.pixels[each]).any()
                    for each in other_ids - {other_id}
                )
                and upper_ids
            ):
                del self.upper_by_pair[pair]

    def check_owners(self, owners):
        counts = sum(self.pixels.values(), np.zeros((HEIGHT, WIDTH), int))
        assert ((owners > 0) == (counts > 0)).all()
        for id, pixels in self.pixels.items():
            assert all(self.layers[owner] >= self.layers[id] for owner in np.unique(owners[pixels]))
        for a, b in combinations(self.pixels, 2):
            if self.layers[a] == self.layers[b]:
                contested = self.pixels[a] & self.pixels[b] & (counts == 2)
                if contested.any() and (upper_id := self.upper_by_pair.get(frozenset((a, b)))):
                    assert (owners[contested] == upper_id).all()
        # The order of two tracks is stored only while one is visible on the other.
        for pair, upper_id in list(self.upper_by_pair.items()):
            lower_id = min(pair - {upper_id})
            if lower_id not in self.pixels or not (owners[self.pixels[lower_id]] == upper_id).any():
                del self.upper_by_pair[pair]


def paint_owners(masks):
    owners = np.zeros((HEIGHT, WIDTH), int)
    for id, mask in masks:
        owners[mask.to_array()] = id
    return owners


def apply_random_edit(rng, model, video):
    """Apply one random edit to `model`, and return the command that makes it in `video`."""
    action = rng.choice(["add", "add", "paint", "paint", "raise", "lower", "delete"])
    id = rng.choice(list(model.pixels)) if model.pixels and action != "add" else None
    if id and action == "delete":
        del model.pixels[id], model.layers[id]
        return commands.Delete(id)
    if id and action in ("raise", "lower"):
        layers = [layer for other_id, layer in model.layers.items() if other_id != id] or [0]
        model.layers[id] = max(layers) + 1 if action == "raise" else min(layers) - 1
        return commands.Raise(id) if action == "raise" else commands.Lower(id)
    mask = make_box_mask(*(rng.randrange(1, 30) for _ in range(4)))
    pixels, owners = mask.to_array(), paint_owners(video.frames[0].masks.items())
    if id:
        model.paint_mask(id, pixels, owners)
    else:
        new_id = max([video.max_removed_track_id, *model.pixels]) + 1
        model.layers[new_id] = max(
            [0, *(n for i, n in model.layers.items() if (owners[pixels] == i).mean() > 0.5)]
        )
        model.paint_mask(new_id, pixels, owners)
    return commands.SetMask(id, 0, mask.counts, "kite")


@pytest.mark.parametrize("seed", range(20))
def test_random_edits_match_a_dense_model(seed):
    rng, model, video = random.Random(seed), DenseLayers(), make_video([{}])
    for _ in range(30):
        video = apply_random_edit(rng, model, video).apply_to(video, None)
        (frame,) = video.frames
        assert get_whole_masks(frame) == {i: Mask.from_array(p) for i, p in model.pixels.items()}
        owners = paint_owners(frame.masks.items())
        assert sum(mask.area for mask in frame.masks.values()) == np.count_nonzero(owners)
        model.check_owners(owners)


def test_painting_the_listed_layers_gives_the_visible_masks():
    video = fix(make_rider_video(), Prompt(1, 0, make_box_mask(0, 0, 50, 30)), None)
    video = add(video, "bus", Prompt(0, 0, make_box_mask(45, 10, 50, 38)), None)
    layers = list_layers(video.frames[0], LayerOrder.from_video(video))
    assert layers[0] == (1, make_box_mask(0, 0, 50, 30))
    assert (paint_owners(layers) == paint_owners(video.frames[0].masks.items())).all()


def test_undo_and_redo_restore_the_file_exactly(tmp_path):
    rng, model = random.Random(0), DenseLayers()
    video = render_footage(make_video([{}] * 3), tmp_path / "frames")
    result = Result(save_result(video, tmp_path / "result"))
    contents = [result.path.read_bytes()]
    for _ in range(25):
        command = apply_random_edit(rng, model, result.video)
        if result.apply(str(command), lambda video, each=command: each.apply_to(video, None)):
            contents.append(result.path.read_bytes())
    assert b"deleted_tracks" in contents[-1] and b"covered" in contents[-1]
    result = Result(result.path)
    for step, states in (result.undo, contents[-2::-1]), (result.redo, contents[1:]):
        for expected in states:
            step()
            assert result.path.read_bytes() == expected


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"id": 1, "counts": [5, 5]}, "96×48"),
        ({"id": 1, "counts": "\x01"}, "not a compressed RLE"),
        ({"id": 9, "counts": HELMET.counts}, "no track 9"),
        ({"id": None, "counts": HELMET.counts}, "needs a name"),
        ({"id": None, "counts": [WIDTH * HEIGHT], "name": "hat"}, "to add hat"),
    ],
)
def test_invalid_exact_mask_raises(fields, expected_message):
    command = msgspec.convert({"type": "SetMask", "frame": 0} | fields, commands.JsonCommand)
    with pytest.raises(CarqError, match=expected_message):
        command.apply_to(make_rider_video(), None)


def test_erasing_every_pixel_confirms_the_absence():
    frame = commands.SetMask(2, 0, [WIDTH * HEIGHT]).apply_to(make_rider_video(), None).frames[0]
    assert (frame.masks, frame.confirmed) == ({1: PERSON}, {2})
