"""Runs one segmenter over one source, and stores its frames in a journal."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch

from carq_cli.annotations import Frame, Video
from carq_cli.errors import CarqError
from carq_cli.labels.builders import LazyFrames
from carq_cli.media.source import FrameSource
from carq_cli.segmenters import Segmenter, Step, remap_frame_ids
from carq_cli.settings import Settings
from carq_cli.stream.heap import trim_heap
from carq_cli.stream.journal import Journal

HEAP_TRIM_INTERVAL_FRAMES = 64

IdMapping = Mapping[int, Sequence[int]]
"""See `FinalTracks.id_mapping`."""


class Driver:
    """Runs `segmenter` on `source`, resuming from the state in `journal` if it has one."""

    def __init__(
        self,
        segmenter: Segmenter[Any],
        settings: Settings,
        source: FrameSource,
        journal: Journal,
        device: torch.device,
    ) -> None:
        self.segmenter, self.settings, self.source = segmenter, settings, source
        self.journal, self.device = journal, device
        initial_state = segmenter.create_state(source)
        self.state = journal.read_state(type(initial_state), device) or initial_state
        self.frame_count = len(journal.list_frame_indices())
        """The frames annotated, those of an interrupted run included."""

    @property
    def progress(self) -> int:
        """The completed work in frames. Below `frame_count` while a later pass is pending."""
        return round(self.frame_count * self.segmenter.get_completed_fraction(self.state))

    def run_steps(self) -> Generator[tuple[Step, set[int]], None, None]:
        """Run the remaining steps. Yield each with the indices of the frames that it adds."""
        journal = self.journal
        try:
            with closing(
                self.segmenter.run_steps(self.source, self.state, journal.read_frame)
            ) as steps:
                for step in steps:
                    new_indices = {
                        frame.index for frame in step.frames if journal.write_frame(frame)
                    }
                    self.frame_count += len(new_indices)
                    if self.frame_count % HEAP_TRIM_INTERVAL_FRAMES < len(new_indices):
                        trim_heap()
                    journal.commit_if_due(self.state)
                    yield step, new_indices
        except torch.OutOfMemoryError as error:
            raise CarqError(
                f"{self.source.path}: {self.device} has too little memory; lower --size"
            ) from error
        journal.commit_state(self.state)

    def build_video(self) -> tuple[Video, IdMapping]:
        """Return the annotations with final track ids, and the mapping from provisional ids."""
        final_tracks, source = self.segmenter.finalize_tracks(self.state), self.source
        journal, indices = self.journal, self.journal.list_frame_indices()
        video = Video(
            source.name,
            source.width,
            source.height,
            self.segmenter.categories,
            final_tracks.tracks,
            LazyFrames(
                len(indices),
                lambda k: _read_final_frame(journal, indices[k], final_tracks.id_mapping),
            ),
            source.path,
            {
                "model": self.segmenter.model,
                "settings": asdict(self.settings),
            },
            source.incomplete,
        )
        return video, final_tracks.id_mapping


def _read_final_frame(journal: Journal, index: int, id_mapping: IdMapping) -> Frame:
    """Read frame `index` from `journal`, and apply `id_mapping` to its ids."""
    frame = journal.read_frame(index)
    assert frame is not None
    return remap_frame_ids(frame, id_mapping)
