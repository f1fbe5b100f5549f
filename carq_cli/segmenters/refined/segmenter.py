"""Runs the default mode, and then the refinement passes over its result."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace

import torch

from carq_cli.annotations import Frame
from carq_cli.media.source import DecodedFrame, FrameSource
from carq_cli.model.network import Network
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.loop import propagate_masks
from carq_cli.segmenters import FinalTracks, FrameReader, Segmenter, Step, remap_frame_ids
from carq_cli.segmenters.joining import TrackLink, join_tracks, select_links
from carq_cli.segmenters.queries import QuerySegmenter
from carq_cli.segmenters.queries.runner import QueryState
from carq_cli.segmenters.refined.anchors import TrackSpan
from carq_cli.segmenters.refined.passes import RefinementState, refine_draft
from carq_cli.segmenters.refined.policy import RefinementPolicy, merge_into_draft
from carq_cli.settings import Settings

DRAFT_TIME_FRACTION = 0.1
"""For the progress bar. Each of the two passes has half of the rest."""


@dataclass
class RefinedState:
    draft: QueryState = field(default_factory=QueryState)
    first_index: int | None = None
    """Of the draft's first frame."""
    refinement: RefinementState = field(default_factory=RefinementState)
    links: list[TrackLink] = field(default_factory=list)


class RefinedSegmenter(Segmenter[RefinedState]):
    def __init__(
        self, settings: Settings, network: Network, device: torch.device, threads: int
    ) -> None:
        # Under the VIS benchmarks' protocol every query would be propagated, however low its score.
        self.settings = replace(settings, benchmark=False)
        self.draft_segmenter = QuerySegmenter(self.settings, network, device, threads)
        self.engine = PropagationEngine(device, settings.precision, threads)
        self.categories, self.model = self.draft_segmenter.categories, settings.model

    @property
    def fingerprint(self) -> str:
        return self.draft_segmenter.fingerprint

    def create_state(self, source: FrameSource) -> RefinedState:
        return RefinedState()

    def run_steps(
        self, source: FrameSource, state: RefinedState, read_frame: FrameReader
    ) -> Generator[Step, None, None]:
        """Yield the steps of the draft, then of the backward and forward refinement passes.

        A pipe is instead refined in one forward pass, along with the draft.
        """
        refinement = state.refinement
        if not source.seekable:
            yield from self._refine_pipe(source, state, read_frame)
            return
        if refinement.spans is None:
            with closing(self.draft_segmenter.run_steps(source, state.draft, read_frame)) as steps:
                for step in steps:
                    if state.first_index is None:
                        state.first_index = step.frames[0].index
                    yield step
        draft, indices = (
            self.draft_segmenter.finalize_tracks(deepcopy(state.draft)),
            self._get_indices(state),
        )
        # A track is referred to by the first of its provisional ids.
        first_ids = {track: id for id, (track,) in sorted(draft.id_mapping.items(), reverse=True)}
        id_map = {id: [first_ids[track]] for id, (track,) in draft.id_mapping.items()}
        classes = {id: draft.tracks[track].category_id for track, id in first_ids.items()}

        def read_draft(index: int) -> Frame | None:
            """Return the stored frame `index` with one id per track, or None if it is absent."""
            return (frame := read_frame(index)) and remap_frame_ids(frame, id_map)

        for frame in refine_draft(self.engine, source, indices, read_draft, classes, refinement):
            yield Step([frame] if frame else [], classes)
        links = refinement.backward.links | refinement.forward.links
        state.links = select_links(links, filter(None, map(read_draft, indices)))

    def get_completed_fraction(self, state: RefinedState) -> float:
        """Return the completed fraction, from 0 to 1, of the draft and both refinement passes.

        It is `DRAFT_TIME_FRACTION` during the draft, and 1 for a pipe, which has no later pass.
        """
        if state.refinement.spans is None:
            return 1.0 if state.refinement.frame_count else DRAFT_TIME_FRACTION
        fraction = state.refinement.frame_count / (2 * len(self._get_indices(state)) or 1)
        return DRAFT_TIME_FRACTION + (1 - DRAFT_TIME_FRACTION) * fraction

    def finalize_tracks(self, state: RefinedState) -> FinalTracks:
        """Return the draft's tracks, joined by `state.links` and numbered from 1.

        After a complete forward pass, tracks that were left with no pixel are dropped.
        """
        draft, last = self.draft_segmenter.finalize_tracks(state.draft), state.draft.key
        forward = state.refinement.forward
        is_complete = last is not None and forward.last_index == last.index
        return join_tracks(
            draft, state.links, forward.visible_ids if is_complete else draft.id_mapping
        )

    def _get_indices(self, state: RefinedState) -> range:
        """Return the indices of the draft's frames."""
        if state.first_index is None or state.draft.key is None:
            return range(0)
        return range(state.first_index, state.draft.key.index + 1, self.settings.stride)

    def _refine_pipe(
        self, source: FrameSource, state: RefinedState, past: FrameReader
    ) -> Iterator[Step]:
        """Yield the draft's steps for the pipe `source`, with each frame refined on arrival.

        A pipe is read once, so each object is prompted where it first appears. `past` reads the
        frames that were yielded earlier.
        """
        settings, pending, forward = (
            self.settings,
            dict[int, DecodedFrame](),
            state.refinement.forward,
        )
        spans: dict[int, TrackSpan] = {}

        def retain_frame(decoded_frame: DecodedFrame) -> DecodedFrame:
            """Keep `decoded_frame` in `pending` until its draft is refined, and return it."""
            return pending.setdefault(decoded_frame.index, decoded_frame)

        def refine_frame(draft: Frame, classes: Mapping[int, int]) -> Frame:
            """Return `draft` redrawn by the engine or, if it was redrawn before, made disjoint.

            `classes` maps track ids to category ids.
            """
            for id, category_id in classes.items():
                spans[id] = TrackSpan(category_id, *[draft.index] * 3)
            if not (decoded_frame := pending.pop(draft.index, None)):
                return merge_into_draft(
                    draft, {}, {}, spans
                )  # A gap in a redrawn frame was filled.
            policy = RefinementPolicy(self.engine, lambda _: draft, {}, spans, forward)
            [frame] = propagate_masks(self.engine, [decoded_frame], policy)
            return frame or draft

        decoded_frames = map(
            retain_frame, source.pictures(settings.start, settings.end, settings.stride)
        )
        for step in self.draft_segmenter.annotate_frames(source, decoded_frames, state.draft, past):
            frames = sorted(step.frames, key=lambda frame: frame.index)
            yield replace(step, frames=[refine_frame(frame, step.classes) for frame in frames])
