"""Access control, reading and previews. Every request goes to the test's own server."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from threading import Event
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest
from editing_helpers import make_box_mask, make_video, read_video, save_result
from footage import HEIGHT, WIDTH, write_clip
from review_client import Client

from carq_cli.annotations import Box, Frame
from carq_cli.errors import CarqError
from carq_cli.formats.coco_video.frame_decoding import VideoPart
from carq_cli.mask import Mask
from carq_cli.review import workspace
from carq_cli.review.models import ModelLoader
from carq_cli.review.server import serve_review

RENAME = {"id": "1", "command": {"type": "Rename", "id": 1, "name": "dog"}}


def test_requests_require_the_token(client, result_directory):
    before = read_video(result_directory)
    assert client.url.hostname == "127.0.0.1"
    for query in "", "token=", "token=%C3%A9", client.url.query[:-1]:
        for path in "/", "/api/results", "result", "frames/0/image", "masks/0-1":
            assert client.send_request(path, query=query).status == 403
        assert client.send_request("commands", RENAME, query=query).status == 403
    assert read_video(result_directory) == before
    assert client.send_request("commands", RENAME).status == 200
    assert read_video(result_directory) != before


def test_other_hosts_and_origins_are_refused(client, result_directory):
    before, port = read_video(result_directory), client.url.port
    for host in f"site.invalid:{port}", f"127.0.0.1.site.invalid:{port}":
        assert client.send_request("result", Host=host).status == 400
        assert client.send_request("/page/main.js", Host=host).status == 400
    for origin in "http://site.invalid", "null", f"http://127.0.0.1:{port + 1}":
        assert client.send_request("commands", RENAME, Origin=origin).status == 403
    assert read_video(result_directory) == before
    tunnel = "localhost:8800"
    assert (
        client.send_request("commands", RENAME, Host=tunnel, Origin=f"http://{tunnel}").status
        == 200
    )


def test_single_use_url_works_once(result_directory, start_server):
    server = start_server(result_directory)
    client, path = Client(server.url), urlsplit(server.single_use_url).path
    assert client.send_request(path, query="").headers["Location"] == f"/?{client.url.query}"
    assert client.send_request(path, query="").status == 403


def test_files_outside_the_page_are_not_served(client, result_directory):
    assert client.send_request("/page/main.js").status == 200
    for path in (
        "/page/../access_control.py",
        "/page/%2e%2e/access_control.py",
        f"{result_directory}/annotations.json",
    ):
        assert client.send_request(path).status == 404
    assert client.send_request("frames/20/image").status == 400


def test_invalid_request_returns_its_cause(client):
    for path, body, expected_message in [
        ("frames/0/predict", {"points": [[96, 0, True]]}, "outside"),
        ("frames/0/predict", {"id": 9, "points": [[5, 5, True]]}, "there is no track 9"),
        ("commands", {**RENAME, "id": "job/1"}, "matching regex"),
        ("/api/results/unknown/commands", RENAME, "removed or replaced"),
    ]:
        response = client.send_request(path, body)
        assert (response.status, response.headers.get_content_type()) == (400, "text/plain")
        assert expected_message in response.body.decode()


def test_hover_previews_a_mask_and_drops_overtaken_requests(client, follower, ground_truth):
    def hover(x, y):
        return client.get_json("frames/0/predict", {"points": [[x, y, True]], "hover": True})

    assert hover(70, 40) == {"mask": None, "stale": False}
    started_event, release_event, draw = Event(), Event(), follower.draw

    def draw_when_released(*arguments):
        started_event.set()
        assert release_event.wait(60)
        return draw(*arguments)

    follower.draw = draw_when_released
    with ThreadPoolExecutor() as executor:
        first = executor.submit(hover, 85, 15)
        assert started_event.wait(60)
        waiting = [executor.submit(hover, 45, 35) for _ in range(2)]
        assert next(as_completed(waiting, 60)).result() == {"mask": None, "stale": True}
        release_event.set()
    masks = ground_truth.frames[0].masks
    assert first.result()["mask"] == masks[3].counts
    assert {each.result()["mask"] for each in waiting} == {None, masks[2].counts}


def test_masks_are_whole_and_listed_from_the_bottom(client):
    helmet = make_box_mask(42, 31, 3, 3)
    (id,) = client.send_command("SetMask", id=None, frame=0, counts=helmet.counts, name="x")[
        "created"
    ]
    client.send_command("SetAttribute", id=id, key="occluded", value="true", first=0, last=0)
    assert client.get_json("masks/0-1")[0][-2:] == [
        {"id": 2, "mask": make_box_mask(40, 30).counts},
        {"id": id, "mask": helmet.counts, "attributes": {"occluded": "true"}},
    ]
    client.send_command("SetClassColor", name="x", color="#ff8800")
    result = client.get_json("result")
    assert result["classes"][-1] == {"name": "x", "color": "#ff8800", "isThing": True, "count": 1}
    assert result["tracks"][-1]["attribute_ranges"] == [["occluded", 0, 0, "true"]]


def test_every_doubt_is_listed_until_it_is_confirmed(tmp_path, ground_truth, start_server):
    frames = [{1 + 2 * k: make_box_mask(k % 30 * 3, k // 30 * 6, 2, 2) for k in range(210)}] * 20
    video = make_video(frames, source=ground_truth.source)
    tracks = {id: replace(track, score=0.5) for id, track in video.tracks.items()}
    client = Client(start_server(save_result(replace(video, tracks=tracks), tmp_path / "a")).url)
    first, *others = client.get_json("doubts")["doubts"]
    assert len(others) == 209
    client.send_command("Confirm", id=first["id"], frame=first["frame"])
    assert client.get_json("doubts")["doubts"] == others


def test_long_result_is_shown_before_it_is_decoded(tmp_path, start_server, monkeypatch):
    images = (np.zeros((HEIGHT, WIDTH, 3), np.uint8) for _ in range(2))
    mask = Mask.from_array(np.eye(HEIGHT, WIDTH, dtype=bool))
    frames = [
        Frame(t, {1: mask} if t % 700 < 450 else {}, t / 10, confirmed=frozenset([1] * (t == 900)))
        for t in range(2100)
    ]
    frames[199] = Frame(199, {}, 19.9, labelled=False)
    frames[600] = Frame(600, {}, 60.0, boxes={1: Box(1, 1, 5, 5)})
    video = make_video([{1: mask}], source=write_clip(tmp_path / "a.mp4", images))
    directory = save_result(
        replace(video, width=WIDTH, height=HEIGHT, frames=frames), tmp_path / "a"
    )
    decoded_parts, decode_frames = [], VideoPart.decode_frames
    monkeypatch.setattr(workspace, "DECODE_DELAY_SECONDS", 600)
    monkeypatch.setattr(
        VideoPart, "decode_frames", lambda part: decoded_parts.append(part) or decode_frames(part)
    )
    client = Client(start_server(directory).url)
    assert client.get_json("video")["indices"] == list(range(2100))
    assert client.send_request("frames/0/image").status == 200
    assert client.get_json("masks/0-1") == [[{"id": 1, "mask": mask.counts}]]
    (track,) = client.get_json("result")["tracks"]
    assert track["runs"] == [[0, 449], [600, 600], [700, 1149], [1400, 1849]]
    assert (track["frames"], track["confirmed"], len(decoded_parts)) == (1350, [900], 1)
    client.send_command("Rename", id=1, name="dog")  # Its summary now comes from decoded frames.
    (renamed,) = client.get_json("result")["tracks"]
    assert renamed == track | {"name": "dog"}


def test_strided_result_serves_its_source_frames(tmp_path, start_server):
    images = (np.full((HEIGHT, WIDTH, 3), 10 * index, np.uint8) for index in range(20))
    video = make_video([], source=write_clip(tmp_path / "grays.mp4", images))
    frames = [Frame(index, {}, index / 10) for index in (3, 8, 13, 18)]
    video = replace(video, width=WIDTH, height=HEIGHT, frames=frames)
    client = Client(start_server(save_result(video, tmp_path / "strided")).url)
    assert client.get_json("video")["indices"] == [3, 8, 13, 18]
    for index in 18, 3, 13:
        jpeg = np.frombuffer(client.send_request(f"frames/{index}/image").body, np.uint8)
        assert cv2.imdecode(jpeg, cv2.IMREAD_COLOR).mean() == pytest.approx(10 * index, abs=3)


def test_startup_errors_name_their_cause(result_directory, ground_truth, tmp_path, start_server):
    with pytest.raises(CarqError, match="no such file"):
        start_server(tmp_path / "absent.mp4")
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        with (
            pytest.raises(CarqError, match=f"port {port} cannot"),
            serve_review(result_directory, ModelLoader(), port),
        ):
            pass
    shutil.rmtree(ground_truth.source)
    with pytest.raises(CarqError, match=r"scene has moved or changed .* --footage"):
        start_server(result_directory)


def test_unexpected_model_error_refuses_the_prompt(client, follower):
    def fail_draw(*arguments):
        raise RuntimeError("out of memory")

    follower.draw = fail_draw
    response = client.send_request("frames/0/predict", {"points": [[85, 15, True]]})
    assert (response.status, response.body) == (400, b"out of memory")


def test_occupied_default_port_is_named_in_a_warning(client, result_directory):
    warnings = []
    with serve_review(result_directory, ModelLoader(), on_warning=warnings.append) as server:
        assert urlsplit(server.url).port != client.url.port
    (warning,) = warnings
    assert f"Port {client.url.port} is in use" in warning
