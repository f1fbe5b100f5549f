"""Annotates a video from a user's prompts: once forwards, then backwards from each prompt."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from carq_cli.annotations import Frame
from carq_cli.checkpoints.hub import SAM
from carq_cli.concurrency import prefetch_items
from carq_cli.media.source import FrameSource
from carq_cli.propagation.engine import PropagationEngine
from carq_cli.propagation.loop import propagate_masks, read_backward
from carq_cli.segmenters import FinalTracks, FrameReader, Segmenter, Step
from carq_cli.segmenters.memory.backward import BackwardPolicy, BackwardState
from carq_cli.segmenters.memory.forward import ForwardPolicy, ForwardState
from carq_cli.segmenters.memory.prompt_index import PromptIndex
from carq_cli.segmenters.prompts import PromptSet, collect_prompts
from carq_cli.settings import Settings
from carq_cli.storage.digests import compute_file_digest


@dataclass
class PromptState:
    forward: ForwardState = field(default_factory=ForwardState)
    backward: BackwardState | None = None
    """Set once the forward pass is over."""
    visible_ids: set[int] = field(default_factory=set)
    """The objects that have had a mask."""


class PromptSegmenter(Segmenter[PromptState]):
    model = SAM.name

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        threads: int | None = None,
        load_prompts: Callable[[FrameSource], PromptSet] | None = None,
    ) -> None:
        """`load_prompts` replaces `settings.objects` and `settings.labels`."""
        self.settings, self.device, self.threads = settings, device, threads
        self.load_prompts = load_prompts or partial(collect_prompts, settings)
        self.prompt_set = PromptSet()
        self.categories = self.prompt_set.categories
        """Those of the source that was started last."""

    @cached_property
    def engine(self) -> PropagationEngine:
        """The propagation engine, loaded on first use, after the prompts have been validated."""
        return PropagationEngine(self.device, self.settings.precision, self.threads)

    @cached_property
    def fingerprint(self) -> str:
        """The digest of SAM's weights file."""
        return compute_file_digest(SAM.fetch_directory() / "model.safetensors")

    def create_state(self, source: FrameSource) -> PromptState:
        """Load and store the prompts and categories for `source`, and return an empty state."""
        self.prompt_set = self.load_prompts(source)
        self.categories = self.prompt_set.categories
        return PromptState()

    def run_steps(
        self, source: FrameSource, state: PromptState, read_frame: FrameReader
    ) -> Generator[Step, None, None]:
        """Yield a step for each frame of the forward pass, then for each backward revision."""
        tracks = self.prompt_set.tracks
        with closing(self._propagate_prompts(source, state, read_frame)) as frames:
            for frame in filter(None, frames):
                state.visible_ids.update(frame.masks)
                yield Step([frame], {id: tracks[id].category_id for id in frame.masks})

    def finalize_tracks(self, state: PromptState) -> FinalTracks:
        """Return the prompted tracks that have had a mask, with their ids unchanged."""
        tracks = {id: self.prompt_set.tracks[id] for id in sorted(state.visible_ids)}
        return FinalTracks(tracks, {id: [id] for id in tracks})

    def _propagate_prompts(
        self, source: FrameSource, state: PromptState, past: FrameReader
    ) -> Generator[Frame | None, None, None]:
        """Run the forward pass and, if `source` is seekable, the backward pass, resuming `state`.

        Yields each new or revised frame, or None for a frame with no output. `past` reads the
        frames that were yielded earlier.
        """
        prompts, forward = PromptIndex(self.prompt_set.prompts), state.forward
        if state.backward is None:
            policy = ForwardPolicy(prompts, self.prompt_set.confirmed, self.settings, forward)
            decoded_frames = policy.read_frames(source)
            # A pipe is read on this thread, where a signal can interrupt the wait for a frame.
            decoded_frames = prefetch_items(decoded_frames) if source.seekable else decoded_frames
            yield from propagate_masks(self.engine, decoded_frames, policy)
            self._check_pipe_length(source, forward.last_index)
            forward.tracker.objects.clear()
            state.backward = BackwardState()
        if source.seekable and forward.first_index is not None:
            annotated = range(forward.first_index, forward.last_index + 1, self.settings.stride)
            reverse = BackwardPolicy(prompts, annotated, forward.cuts, past, state.backward)
            objects = reverse.tracker.objects
            decoded_frames = read_backward(source, reverse.get_pending_indices, lambda: not objects)
            yield from propagate_masks(self.engine, decoded_frames, reverse)

    def _check_pipe_length(self, source: FrameSource, last_index: int) -> None:
        """Mark a pipe as incomplete if it ended before a frame that has a prompt."""
        late = [
            p.frame for p in self.prompt_set.prompts if not p.is_absent and p.frame > last_index
        ]
        if late and not (source.seekable or source.incomplete or self.settings.end is not None):
            source.incomplete = f"it ended before frame {min(late)}, which has a prompt"
