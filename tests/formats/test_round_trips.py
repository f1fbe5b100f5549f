"""Each format reads back what it wrote, and warns of what it cannot store."""

import tracemalloc
from dataclasses import replace

import pytest
from formats_helpers import (
    CATEGORIES,
    get_frame_masks,
    make_random_video,
    make_rectangle_mask,
    make_street_video,
    save_frames,
)

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track
from carq_cli.errors import CarqError
from carq_cli.formats import detect, mots, spool
from carq_cli.formats.tables import read_table
from carq_cli.labels.builders import LazyFrames

LOSSLESS_FORMATS = ["coco-video", "coco", "panoptic", "cvat"]


def write_and_read(name, video, directory):
    formats.write(name, video, directory)
    (restored,) = formats.read(directory / formats.WRITERS[name].output_name)
    return restored


def write_and_collect_warnings(name, video, directory):
    warnings = []
    formats.write(name, video, directory, warnings.append)
    return "\n".join(warnings)


@pytest.mark.parametrize("name", LOSSLESS_FORMATS)
@pytest.mark.parametrize("seed", range(8))
def test_lossless_formats_keep_everything(name, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BUFFER_BYTES", 100)
    video = make_random_video(seed, ids=(1, 2, 300, 70_000))
    frames = [
        replace(f, index=3 + 2 * f.index, name=f"é <{f.index}>.JPG" if seed % 2 else None)
        for f in video.frames
    ]
    tracks = {
        track_id: replace(track, iscrowd=track_id == 2) for track_id, track in video.tracks.items()
    }
    video = replace(
        video, tracks=tracks, frames=frames, source=tmp_path / "a.mp4", incomplete="cut"
    )
    video.source.write_bytes(b"footage")
    restored = write_and_read(name, video, tmp_path)
    if name in ("coco", "panoptic") and not seed % 2:  # every COCO image has a file name
        video = replace(video, frames=[replace(f, name=f"frame_{f.index:06d}.jpg") for f in frames])
    assert replace(restored, frames=list(restored.frames)) == video


@pytest.mark.parametrize("name", ["mots", "mots-png", "davis"])
@pytest.mark.parametrize("seed", range(6))
def test_label_formats_keep_masks_and_identities(name, seed, tmp_path):
    video = make_random_video(seed, CATEGORIES[:2], size=(15, 21))
    restored = write_and_read(name, video, tmp_path)
    offset = {track_id: 0 if name == "davis" else {1: 2000, 3: 1000}[t.category_id]
              for track_id, t in video.tracks.items()}  # fmt: skip
    expected = [{offset[k] + k: m for k, m in f.items()} for f in get_frame_masks(video)]
    assert (
        get_frame_masks(restored) == expected[name == "mots" and not expected[0] :]
    )  # text starts at a row
    assert get_frame_masks(write_and_read(name, restored, tmp_path / "again")) == get_frame_masks(
        restored
    )


def test_mot_keeps_boxes(tmp_path):
    formats.write("mot", make_street_video(), tmp_path)
    assert (tmp_path / "mot.txt").read_text().splitlines()[0] == "1,1,3,9,6,12,0.9,-1,-1,-1"
    assert read_table(tmp_path / "mot.txt").rows[0][1:7] == (0, 1, (2, 8, 8, 20), None, 0.9, False)
    (restored,) = detect.read_videos(tmp_path / "mot/gt/gt.txt", save_frames(tmp_path / "frames"))
    assert restored.frames[1].boxes == {1: (3, 8, 9, 20), 2: (20, 10, 30, 16)}
    assert [category.name for category in restored.categories] == ["person", "car"]


@pytest.mark.parametrize("name", LOSSLESS_FORMATS)
def test_a_video_with_no_objects_survives_a_round_trip(name, tmp_path):
    video = replace(make_street_video(), tracks={}, frames=[Frame(0, {}), Frame(1, {})])
    restored = write_and_read(name, video, tmp_path)
    assert (restored.tracks, get_frame_masks(restored), restored.width) == ({}, [{}, {}], 32)


def make_many_tracks_video(count):
    """Return a frame for each of `count` tracks, alternately person and car."""
    tracks = {k: Track(k, (3, 1)[k % 2], 1 - k / 1e4) for k in range(1, count + 1)}
    frames = [Frame(k - 1, {k: make_rectangle_mask(1, 1, 2, 2)}) for k in tracks]
    return replace(make_street_video(), tracks=tracks, frames=frames)


def test_mots_ids_past_999_stay_out_of_other_classes(tmp_path):
    formats.write("mots", make_many_tracks_video(2100), tmp_path)
    rows = [line.split() for line in (tmp_path / "mots.txt").read_text().splitlines()]
    assert len({row[1] for row in rows}) == 2100
    assert [row[2] for row in rows] == ["2", "1"] * 1050
    assert all(int(row[1]) // 1000 == int(row[2]) or int(row[1]) > 10**6 for row in rows)
    with pytest.raises(CarqError, match="999 tracks"):
        formats.write("mots-png", make_many_tracks_video(1000), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mots.txt"]


def test_mots_never_uses_the_ignore_class_for_an_object(tmp_path):
    categories = [Category(i, f"c{i}") for i in range(12)]
    video = make_random_video(0, categories, ids=range(1, 13), size=(40, 40))
    assert "11 is c7" in write_and_collect_warnings("mots", video, tmp_path)
    for name in "mots", "mots-png":
        restored = write_and_read(name, video, tmp_path)
        assert len({t.category_id for t in restored.tracks.values()} - {mots.IGNORE_CLASS}) == 12
    assert {c.id: c.name for c in restored.categories}[11] == "c7"


def test_davis_warns_when_tracks_exceed_the_palette(tmp_path):
    video = make_many_tracks_video(256)
    video = replace(video, frames=video.frames[252:])
    warnings = write_and_collect_warnings("davis", video, tmp_path)
    assert "2 lowest scores are dropped" in warnings and "more than 20" in warnings
    assert [list(m) for m in get_frame_masks(formats.read(tmp_path / "davis")[0])] == [
        [253],
        [254],
        [],
        [],
    ]


@pytest.mark.parametrize("name", ["panoptic", "mots", "mots-png", "davis"])
def test_shared_pixels_go_to_the_higher_score(name, tmp_path):
    masks = {
        1: make_rectangle_mask(0, 0, 4, 4),
        2: make_rectangle_mask(2, 0, 4, 4),
        4: make_rectangle_mask(1, 1, 1, 1),
    }
    tracks = {1: Track(1, 1, 0.9), 2: Track(2, 1, 0.5), 4: Track(4, 1, 0.1)}
    video = replace(make_street_video(), tracks=tracks, frames=[Frame(0, masks)])
    assert "overlap" in write_and_collect_warnings(name, video, tmp_path)
    (frame_masks,) = get_frame_masks(write_and_read(name, video, tmp_path))
    assert {k % 1000: m for k, m in frame_masks.items()} == {
        1: masks[1],
        2: make_rectangle_mask(4, 0, 2, 4),
    }


def test_frames_that_share_a_stem_get_a_png_each(tmp_path):
    frames = [
        replace(f, name=n)
        for f, n in zip(make_street_video(2).frames, ["a.jpg", "A.png"], strict=True)
    ]
    video = replace(make_street_video(), frames=frames)
    assert get_frame_masks(write_and_read("panoptic", video, tmp_path)) == get_frame_masks(video)


@pytest.mark.parametrize("name", ["coco-video", "coco", "mots"])
def test_memory_does_not_grow_with_the_frames(name, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BUFFER_BYTES", 4096)
    video, masks = make_street_video(), make_street_video().frames[0].masks

    def measure_peak_bytes(length):
        tracemalloc.start()
        frames = LazyFrames(length, lambda index: Frame(index, masks))
        formats.write(name, replace(video, frames=frames), tmp_path)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)  # imports the writer
    assert measure_peak_bytes(800) < measure_peak_bytes(200) + 20_000
