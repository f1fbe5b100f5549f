"""`--refine` on the toy network's draft."""

import pytest
from fake_engine import FakeEngine, select_color
from footage import (
    CAR,
    PERSON,
    STATELESS_CONFIG,
    InMemorySource,
    build_toy_network,
    collect_annotations,
    render_scene,
)

from carq_cli.annotations import Frame, Track
from carq_cli.mask import Mask, are_disjoint, compute_mask_iou
from carq_cli.propagation.budget import CPU_BUDGET
from carq_cli.segmenters import FinalTracks
from carq_cli.segmenters.joining import TrackLink, join_tracks, select_links
from carq_cli.segmenters.refined import segmenter
from carq_cli.segmenters.refined.passes import RefinementState, refine_draft
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator

# The network does not detect this color, and the fake engine matches it to the person.
FADED_COLOR = 70, 70, PERSON[2]


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(segmenter, "PropagationEngine", lambda *arguments: engine)
    return (engine := FakeEngine())


def make_moving_person_clip(length, faded=(), absent=(), side=lambda t: 56):
    people = (
        (FADED_COLOR if t in faded else PERSON, 20 + t, 8, side(t), side(t)) for t in range(length)
    )
    return InMemorySource(
        [render_scene([] if t in absent else [person]) for t, person in enumerate(people)]
    )


def annotate_clip(clip, progress=None, **options):
    annotator = Annotator(
        Settings(**{"refine": True} | options), "cpu", build_toy_network(**STATELESS_CONFIG)
    )
    return collect_annotations(annotator, clip, progress=progress)


def list_visible_indices(frames, id=1):
    return [frame.index for frame in frames if id in frame.masks]


@pytest.mark.parametrize("stride", [1, 2])
def test_mask_is_propagated_to_the_first_and_last_visible_frames(engine, stride):
    clip = make_moving_person_clip(30, faded=[*range(10), *range(24, 30)], absent=[0, 1, 28, 29])
    assert list_visible_indices(annotate_clip(clip, refine=False, stride=stride)[1]) == list(
        range(10, 24, stride)
    )
    tracks, frames = annotate_clip(clip, stride=stride)
    assert list(tracks) == [1] and list_visible_indices(frames) == list(range(2, 28, stride))
    for frame in frames[2:-2]:
        assert frame.masks[1] == select_color(clip.frames[frame.index], PERSON)


def test_object_is_prompted_in_the_frame_of_its_largest_mask(engine):
    annotate_clip(make_moving_person_clip(21, side=lambda t: 72 - 2 * abs(t - 12)))
    [anchor] = {prompt.frame for prompt in engine.prompts}
    assert anchor == pytest.approx(12, abs=1)


def test_a_small_object_keeps_its_draft_and_has_its_gap_filled(engine):
    engine.budget = CPU_BUDGET
    clip = make_moving_person_clip(32, faded=range(9, 24), side=lambda t: 24)
    draft, frames = annotate_clip(clip, refine=False)[1], annotate_clip(clip)[1]
    assert list_visible_indices(draft) == [*range(9), *range(24, 32)] and list_visible_indices(
        frames
    ) == list(range(32))
    assert frames[:8] == draft[:8] and frames[25:] == draft[25:]


def test_a_false_track_on_a_part_of_an_object_is_not_extended(engine):
    """The draft calls a person's shorts a car in frames 3 to 5, and a person in the others."""
    engine.budget, shorts_color = CPU_BUDGET, (20, 230, 30)
    image = render_scene([(PERSON, 20, 8, 24, 80), (shorts_color, 20, 48, 24, 20)])
    body, shorts = select_color(image, PERSON), select_color(image, shorts_color)
    whole = Mask.from_array(body.to_array() | shorts.to_array())
    masks = [{1: body, 2: shorts} if 3 <= t <= 5 else {1: whole} for t in range(10)]
    frames = {t: Frame(t, m, scores=dict.fromkeys(m, 0.95)) for t, m in enumerate(masks)}
    source, classes = InMemorySource([image] * 10), {1: 1, 2: 3}
    for frame in refine_draft(engine, source, list(frames), frames.get, classes, RefinementState()):
        if frame:
            frames[frame.index] = frame
    assert list_visible_indices(frames.values(), 2) == [3, 4, 5]


def test_mask_that_drifts_onto_the_background_does_not_replace_the_draft(engine):
    """From frame 8 on, the person has another color, and a pillar has the person's."""
    engine.budget, other_color = CPU_BUDGET, (20, 230, 30)
    before = render_scene([(PERSON, 20, 8, 56, 56)])
    after = render_scene([(other_color, 20, 8, 24, 56), (PERSON, 100, 8, 56, 56)])
    masks = [select_color(before, PERSON)] * 8 + [select_color(after, other_color)] * 6
    frames = {t: Frame(t, {1: mask}, scores={1: 0.95}) for t, mask in enumerate(masks)}
    source = InMemorySource([before] * 8 + [after] * 6)
    for frame in refine_draft(engine, source, list(frames), frames.get, {1: 1}, RefinementState()):
        if frame:
            frames[frame.index] = frame
    assert [frame.masks[1] for frame in frames.values()] == masks


def test_pipe_is_only_propagated_forward(engine):
    clip = make_moving_person_clip(20, faded=[*range(5), *range(15, 20)])
    clip.seekable = False
    tracks, frames = annotate_clip(clip)
    assert list(tracks) == [1] and list_visible_indices(frames) == list(range(5, 20))
    assert frames[9].masks[1] == select_color(clip.frames[9], PERSON)


def test_gap_filled_masks_of_a_pipe_are_disjoint(engine):
    people = ([(PERSON, 20, 8, 56, 56), (FADED_COLOR, 76, 8, 16, 56)] for t in range(14))
    cars = ([((20, 230, 30), 84, 30, 24, 24)] * (t != 7) for t in range(14))
    clip = InMemorySource(
        [render_scene(person + car) for person, car in zip(people, cars, strict=True)]
    )
    clip.seekable = False
    tracks, frames = annotate_clip(clip, precision="fp32")
    assert len(tracks) == 2 and all(are_disjoint(frame.masks.values()) for frame in frames)


def test_progress_is_monotonic_and_covers_all_passes(engine):
    annotate_clip(make_moving_person_clip(20), (progress_counts := []).append)
    assert (
        progress_counts == sorted(progress_counts)
        and progress_counts[-1] == 20
        and progress_counts[len(progress_counts) // 2] < 12
    )


def test_linked_tracks_are_joined_unless_they_share_many_frames():
    mask = Mask.from_array(render_scene([])[..., 0] > 0)
    frame_ranges = {1: range(5), 2: range(4, 9), 3: range(9), 4: range(9)}
    frames = [
        Frame(t, {id: mask for id in frame_ranges if t in frame_ranges[id]}) for t in range(9)
    ]
    links = select_links({TrackLink(0.7, 5, (1, 2)), TrackLink(0.6, 2, (3, 2))}, frames)
    draft = FinalTracks(
        {id: Track(id, 1, id / 10) for id in frame_ranges}, {id: [id] for id in frame_ranges}
    )
    joined = join_tracks(draft, links, visible_ids={1, 2, 4})
    assert joined.id_mapping == {1: [1], 2: [1], 4: [2]}
    assert joined.tracks == {1: Track(1, 1, 0.2, links=((5, 0.7),)), 2: Track(2, 1, 0.4)}


def test_sam_run_interrupted_at_every_step_equals_an_uninterrupted_run(tmp_path, monkeypatch):
    clip = InMemorySource([render_scene([(CAR, 30 + 2 * t, 20, 60, 48)]) for t in range(7)])
    annotator = Annotator(Settings(task="vps", refine=True), "cpu", build_toy_network())

    tracks, frames = expected = collect_annotations(annotator, clip)
    assert [track.category_id for track in tracks.values()] == [3, 199]
    for frame, pixels in zip(frames, clip.frames, strict=True):
        assert compute_mask_iou([frame.masks[1]], [select_color(pixels, CAR)]).item() > 0.85
        assert frame.masks.keys() == {1, 2} and are_disjoint(frame.masks.values())

    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    for _ in range(3 * 7):
        calls = []

        def interrupt_run(done, calls=calls):
            if calls.append(done) or len(calls) == 2:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            collect_annotations(annotator, clip, tmp_path / "journal", interrupt_run)
    assert collect_annotations(annotator, clip, tmp_path / "journal") == expected
