"""A directory of results in one page."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from editing_helpers import save_result
from PIL import Image
from review_client import Client, wait_until

from carq_cli.errors import CarqError
from carq_cli.mask import Mask
from carq_cli.review import session, workspace_pool
from carq_cli.review.models import ModelLoader
from carq_cli.review.server import serve_review


def list_results(url, *keys):
    """Return the values at `keys` of each result, once the doubts of all are counted."""
    client = Client(url)

    def get_counted_results():
        results = client.get_json("/api/results")["results"]
        return all(each["error"] or each["doubtCount"] is not None for each in results) and results

    return [tuple(each[key] for key in keys) for each in wait_until(get_counted_results)]


@pytest.fixture
def results_directory(ground_truth, tmp_path):
    """Three results, with 0, 2 and 1 low-scoring tracks."""
    for name, weak_ids in ("a", []), ("b", [1, 2]), ("more/c", [3]):
        weak_tracks = {id: replace(ground_truth.tracks[id], score=0.5) for id in weak_ids}
        video = replace(ground_truth, tracks=ground_truth.tracks | weak_tracks)
        save_result(video, tmp_path / "results" / name)
    return tmp_path / "results"


def test_results_are_ordered_by_doubts_and_stay_done(results_directory, monkeypatch):
    with serve_review(results_directory, ModelLoader()) as server:
        assert list_results(server.url, "name", "doubtCount") == [("b", 2), ("more/c", 1), ("a", 0)]
        assert Client(server.url).get_json("/api/results")["classNames"] == ["car", "person"]
        Client(server.url, "b").send_command("MarkDone", done=True)
    monkeypatch.delattr(session.editing, "doubts")  # The counts must come from the cache.
    with serve_review(
        results_directory.rename(results_directory.with_name("moved")), ModelLoader()
    ) as server:
        assert list_results(server.url, "name", "doubtCount", "done") == [
            ("more/c", 1, False),
            ("a", 0, False),
            ("b", 2, True),
        ]


def test_results_open_on_demand_and_keep_their_edits(results_directory, start_server, monkeypatch):
    monkeypatch.setattr(workspace_pool, "MAX_OPEN_RESULTS", 1)
    server = start_server(results_directory)
    open_results = server.session.pool._workspaces
    first, second = Client(server.url, "a"), Client(server.url, "b")
    assert not open_results
    revision = first.send_command("Delete", id=1)["revision"]
    assert len(second.get_json("result")["tracks"]) == 3
    assert [entry.name for entry in open_results] == ["b"]
    result = first.get_json("result")
    assert len(result["tracks"]) == 2 and result["revision"] > revision


def test_damaged_result_is_listed_with_its_error(results_directory, start_server):
    (results_directory / "b" / "annotations.json").write_text("{")
    errors = dict(list_results(start_server(results_directory).url, "name", "error"))
    assert "annotations.json" in errors.pop("b")
    assert errors == {"a": None, "more/c": None}


def test_review_state_of_a_newer_version_is_refused(client, result_directory, start_server):
    client.send_command("MarkDone", done=True)
    (path,) = result_directory.glob(".carq/review/*.sqlite")
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(CarqError, match="written by a newer carq"):
        start_server(result_directory)


def test_photographs_of_mixed_sizes_are_labelled_and_exported_together(tmp_path, start_server):
    (photos := tmp_path / "photos").mkdir()
    sizes = {"IMG 1.jpg": (96, 48), "猫.png": (30, 50)}
    for name, size in sizes.items():
        Image.new("RGB", size).save(photos / name)
    url = start_server(photos).url
    for name, size in sizes.items():
        client = Client(url, name)
        video = client.get_json("video")
        assert (video["width"], video["height"]) == size
        counts = Mask.from_array(np.ones(size[::-1], bool)).counts
        assert client.send_command("SetMask", id=None, frame=0, counts=counts, name="cat")["ok"]
        assert client.get_json("/api/results")["classNames"] == ["cat"]
        assert client.get_json("doubts")["doubts"] == []
    job = client.run_job("Export", format="coco", directory="set", all_results=True)
    assert job["status"] == "done", job["message"]
    (file,) = (tmp_path / "set").rglob("[!.]*.json")
    assert sorted(each["area"] for each in json.loads(file.read_text())["annotations"]) == [
        1500,
        4608,
    ]
    assert list_results(start_server(photos).url, "name", "trackCount") == [(n, 1) for n in sizes]
