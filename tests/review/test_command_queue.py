"""The page's commands apply exactly once, in order."""

from concurrent.futures import ThreadPoolExecutor

from editing_helpers import get_masks, read_video
from review_client import Client

from carq_cli import editing
from carq_cli.errors import CarqError
from carq_cli.review.models import ModelLoader
from carq_cli.review.server import serve_review
from carq_cli.review.store import ReviewStore


def test_retry_applies_once_also_after_a_restart(result_directory):
    with serve_review(result_directory, ModelLoader()) as server, ThreadPoolExecutor() as executor:
        client = Client(server.url)
        replies = executor.map(
            lambda _: client.send_command("Split", "a", id=2, frame=9)["created"], range(3)
        )
        assert list(replies) == [[5]] * 3
        client.send_command("Rename", id=1, name="dog")
        revision = client.send_command("Undo", "b")["revision"]
    with serve_review(result_directory, ModelLoader()) as server:
        assert Client(server.url).url.port == client.url.port
        client = Client(server.url)
        assert client.send_command("Split", "a", id=2, frame=9)["created"] == [5]
        assert client.send_command("Undo", "b")["revision"] > revision
        assert client.list_undo_labels() == ["Split object 2 at frame 9"]


def test_edit_whose_reply_was_not_saved_is_not_repeated(client, monkeypatch):
    def fail_write(*arguments):
        raise CarqError("the disk is full")

    split = {"id": "a", "command": {"type": "Split", "id": 2, "frame": 9}}
    undo = {"id": "b", "command": {"type": "Undo"}}
    client.send_command("Rename", id=1, name="dog")
    monkeypatch.setattr(ReviewStore, "write_documents", fail_write)
    assert client.send_request("commands", split).status == 503
    assert client.get_json("commands", split)["created"] == [5]
    assert client.send_request("commands", undo).status == 503
    assert client.get_json("commands", undo)["message"] == "Undone: Split object 2 at frame 9"
    assert client.list_undo_labels() == ["Renamed object 1 to dog"]


def test_command_refers_to_the_track_that_an_earlier_one_created(client, result_directory):
    client.send_command("Split", "a", id=2, frame=9)
    client.send_command("Rename", id={"created_by": "a"}, name="van")
    assert client.get_json("result")["tracks"][-1]["name"] == "van"
    client.send_command("Batch", commands=[{"type": "Delete", "id": {"created_by": "a"}}])
    masks = get_masks(read_video(result_directory), 2)
    assert list(map(bool, masks)) == [True] * 9 + [False] * 11
    assert not client.send_command("Split", "b", id=2, frame=15)["ok"]
    assert "not created" in client.send_command("Delete", id={"created_by": "b"})["message"]
    assert sorted(read_video(result_directory).tracks) == [1, 2, 4]


def test_invalid_command_is_refused_with_its_cause(client, result_directory):
    def make_fix(height, width):
        mask = {"height": height, "width": width, "counts": "11"}
        return {"type": "Fix", "prompt": {"id": 1, "frame": 0, "mask": mask}}

    before = read_video(result_directory)
    for command, expected_message in [
        ({"type": "Merge", "id": 1, "other_ids": [9]}, "there is no track 9"),
        ({"type": "Rename", "id": 1, "name": " "}, "needs a name"),
        ({"type": "Rename", "id": "one", "name": "dog"}, "Expected `int`"),
        (make_fix(48, 96), "do not add up"),
        (make_fix(1, 2), "the mask is not 96×48"),
        ({"type": "Add", "name": "dog", "prompts": []}, "length >= 1"),
        ({"type": "ApplyLabels", "path": "labels.xml"}, "Invalid value"),
        ({"type": "Undo"}, "nothing to undo"),
        ({"type": "CancelJob", "job": "a"}, "already ended"),
    ]:
        reply = client.send_command(**command)
        assert not reply["ok"] and expected_message in reply["message"]
        assert "carq info" not in reply["message"]
    assert read_video(result_directory) == before


def test_undo_of_an_unseen_edit_by_another_process_is_refused(client, result_directory):
    seen_revision = client.send_command("Rename", id=1, name="dog")["revision"]
    with editing.Result(result_directory) as elsewhere:
        elsewhere.apply("delete", lambda video: editing.delete(video, 2))
    assert not client.send_command("Undo", revision=seen_revision)["ok"]
    assert 2 not in read_video(result_directory).tracks
    seen_revision = client.get_json("status")["revision"]
    for _ in range(2):
        assert client.send_command("Undo", revision=seen_revision)["ok"]
    assert 2 in read_video(result_directory).tracks
    labels = [step["label"] for step in client.get_json("history")["redo"]]
    assert labels == ["Renamed object 1 to dog", "delete"]
