import sqlite3

import pytest
import torch
from footage import (
    PERSON,
    STATELESS_CONFIG,
    InMemorySource,
    build_toy_network,
    collect_annotations,
    generate_moving_frames,
    render_scene,
)

from carq_cli.errors import CarqError
from carq_cli.settings import Settings
from carq_cli.stream.annotator import Annotator


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    "config",
    [{"reliable_side": 96}, {"reliable_side": 96} | STATELESS_CONFIG, {"identity": "query"}],
)
def test_run_interrupted_at_every_step_equals_an_uninterrupted_run(
    tmp_path, monkeypatch, fast, config
):
    network = build_toy_network(**config)
    torch.manual_seed(0)
    for parameter in network.decoder.blocks.parameters():  # so that the query state matters
        parameter += 0.02 * torch.randn_like(parameter)
    annotator = Annotator(Settings(task="vps", fast=fast, threshold=0.3), "cpu", network)
    empty_frame_indices = 5, 6, *range(10, 19)
    clip = InMemorySource(
        [
            render_scene([] if t in empty_frame_indices else [(PERSON, 9 + t, 30, 16, 32)])
            for t in range(24)
        ]
    )
    expected = collect_annotations(annotator, clip)
    assert any(track.category_id == 1 for track in expected[0].values())

    monkeypatch.setattr("carq_cli.stream.journal.COMMIT_SECONDS", 0)
    resume_indices = []
    while not resume_indices or resume_indices[-1] < 24:
        calls = []

        def interrupt_run(done, calls=calls):
            calls.append(done)
            if len(calls) == 2:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            collect_annotations(annotator, clip, tmp_path / "journal", interrupt_run)
        assert calls[0] == (resume_indices[-1] if resume_indices else 0)
        resume_indices.append(calls[1])
    assert len(resume_indices) > 3
    assert collect_annotations(annotator, clip, tmp_path / "journal") == expected


def test_newer_or_corrupt_journal_is_rejected(tmp_path):
    annotator, clip = (
        Annotator(Settings(), "cpu", build_toy_network()),
        InMemorySource(list(generate_moving_frames(1))),
    )
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 99").connection.close()
    (tmp_path / "damaged").write_bytes(b"not a database" * 20)
    with pytest.raises(CarqError, match="newer: written by a newer carq"):
        collect_annotations(annotator, clip, tmp_path / "newer")
    with pytest.raises(CarqError, match="damaged: file is not a database"):
        collect_annotations(annotator, clip, tmp_path / "damaged")
