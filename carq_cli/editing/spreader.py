"""The propagation engine as edits use it: loaded on demand, with progress that can be resumed."""

import hashlib
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from carq_cli.annotations import Frame, Track, Video
from carq_cli.errors import CarqError
from carq_cli.mask import Mask
from carq_cli.media.frames import open_annotated_source
from carq_cli.media.source import FrameSource
from carq_cli.media.subset import SubsetSource
from carq_cli.prompts import Prompt
from carq_cli.propagation.loop import read_in_order
from carq_cli.results.changes import TrackFrameEntry
from carq_cli.segmenters.examples.collection import ExampleSet
from carq_cli.settings import Settings
from carq_cli.sources.provenance import describe_footage
from carq_cli.storage.directories import remove_empty_directories
from carq_cli.stream.journal import VERSION, Journal, open_journal

if TYPE_CHECKING:
    from carq_cli.segmenters.memory import Follower

MAX_JOURNAL_AGE_SECONDS = 7 * 24 * 60 * 60
"""A journal that has not been written for this long belongs to an abandoned edit."""


class Spreader:
    def __init__(
        self,
        follower: "Follower | None" = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
        device: str = "auto",
        journal_directory: Path | None = None,
    ) -> None:
        """`on_progress` gets the frames done and their maximum total, and cancels by raising.

        With `journal_directory`, an edit that is run again resumes from where it was stopped.
        """
        self._loaded_follower, self._on_progress, self._device = follower, on_progress, device
        self._journal_directory = journal_directory
        self._journal_paths: set[Path] = set()
        self._done_count = self._total_count = 0
        self._is_stopped = False
        self._predictions: dict[object, dict[int, TrackFrameEntry]] = {}
        self._found_objects: dict[object, tuple[Mapping[int, Track], list[Frame]]] = {}

    @cached_property
    def _follower(self) -> "Follower":
        """The `Follower` given to the constructor, or else one loaded on first use."""
        if self._loaded_follower:
            return self._loaded_follower
        from carq_cli.segmenters.memory import Follower

        return Follower(self._device)

    @property
    def has_journals(self) -> bool:
        """Whether this spreader has stored progress that a rerun would resume from."""
        return bool(self._journal_paths)

    def stop(self) -> None:
        """End propagation after the current frame, keeping the frames done. Any thread may call."""
        self._is_stopped = True

    def set_remaining_frames(self, frame_count: int) -> None:
        """Set the progress total to the frames done plus `frame_count`."""
        self._total_count = self._done_count + frame_count

    def draw_mask(self, video: Video, prompt: Prompt) -> Mask | None:
        """Return the mask for `prompt` in its own frame of `video`, or None if nothing is found."""
        decoded_frame = next(read_in_order(open_footage(video), [prompt.frame]))
        return self._follower.draw(decoded_frame, prompt)[0]

    def propagate_prompt(
        self, video: Video, prompt: Prompt, indices: Sequence[int]
    ) -> Generator[TrackFrameEntry, None, None]:
        """Yield the mask and score of the prompt's object at each of `indices`, until `stop`.

        Predictions are cached, so that an edit is reapplied after a concurrent one without SAM.
        """
        key = video.source, replace(prompt, id=0), indices[0] > prompt.frame
        cache = self._predictions.setdefault(key, {})
        cached = [cache[index] for index in takewhile(cache.__contains__, indices)]
        yield from cached
        if self._is_stopped or len(cached) == len(indices):
            return
        with closing(self._track_prompt(video, prompt, indices)) as frames:
            for frame in islice(frames, 1 + len(cached), None):
                mask, score = frame.masks.get(prompt.id), frame.scores.get(prompt.id)
                cache[frame.index] = TrackFrameEntry(mask, score)
                yield cache[frame.index]
                if self._is_stopped:
                    return

    def _track_prompt(
        self, video: Video, prompt: Prompt, indices: Sequence[int]
    ) -> Generator[Frame, None, None]:
        """Yield the prompt's own frame, and then its object in the frames at `indices`."""
        from carq_cli.propagation.state import TrackerState

        source, indices = open_footage(video), [prompt.frame, *indices]
        with self._open_journal(video, prompt, indices) as journal:
            tracker = journal.read_state(TrackerState, self._follower.device) or TrackerState()
            done_count = len(journal.list_frame_indices())
            for frame in filter(None, map(journal.read_frame, indices[:done_count])):
                self._report_progress(frame.index != prompt.frame)
                yield frame
            decoded_frames = read_in_order(source, indices[done_count:])
            with closing(self._follower.follow(decoded_frames, [prompt], tracker)) as frames:
                for frame in frames:
                    journal.write_frame(frame)
                    journal.commit_if_due(tracker)
                    self._report_progress(frame.index != prompt.frame)
                    try:
                        yield frame
                    except GeneratorExit:  # The caller needs no more frames.
                        break
            # One edit may run many propagations that are each too short for a commit to be due.
            journal.commit_state(tracker)

    def refine_masks(self, video: Video, draft: Mapping[int, Frame]) -> Iterator[Frame]:
        """Yield the frames that `segment --refine` would redraw, given `draft` by frame index."""
        from carq_cli.segmenters.refined.passes import RefinementState, refine_draft

        source, follower = open_footage(video), self._follower
        classes = {id: track.category_id for id, track in video.tracks.items()}
        contents = [(f.index, f.masks, f.scores, sorted(f.confirmed)) for f in draft.values()]
        with self._open_journal(video, contents, classes) as journal:
            state = journal.read_state(RefinementState, follower.device) or RefinementState()

            def read_draft(index: int) -> Frame | None:
                """Return frame `index` as already refined, else from `draft`, else None."""
                return journal.read_frame(index) or draft.get(index)

            self.set_remaining_frames(2 * len(draft))
            self._report_progress(state.frame_count)
            for frame in refine_draft(follower, source, list(draft), read_draft, classes, state):
                if frame:
                    journal.write_frame(frame)
                journal.commit_if_due(state)
                self._report_progress(1)
            journal.commit_state(state)
            yield from filter(None, map(journal.read_frame, journal.list_frame_indices()))

    def find_objects(
        self,
        video: Video,
        id: int,
        example_set: ExampleSet,
        known_masks: Mapping[int, Sequence[Mask]],
    ) -> tuple[Mapping[int, Track], list[Frame]]:
        """Return the tracks and frames of the objects like `example_set`, taken from track `id`.

        `known_masks` has the index of each frame to search, and the objects to ignore in it. The
        result is cached as in `propagate_prompt`, and `stop` keeps what has been found.
        """
        from carq_cli.segmenters.examples.segmenter import ExampleSegmenter
        from carq_cli.stream.driver import Driver

        if (key := (video.source, id)) in self._found_objects:
            return self._found_objects[key]
        indices, settings, follower = list(known_masks), Settings(), self._follower
        self.set_remaining_frames(len(indices))
        self._report_progress(0)
        segmenter = ExampleSegmenter(
            settings, example_set, follower, None, lambda position: known_masks[indices[position]]
        )
        source = SubsetSource(open_footage(video), indices)
        with self._open_journal(video, example_set.digest, known_masks) as journal:
            driver = Driver(segmenter, settings, source, journal, follower.device)
            self._report_progress(driver.frame_count)
            with closing(driver.run_steps()) as steps:
                for _, new_indices in steps:
                    self._report_progress(len(new_indices))
                    if self._is_stopped:
                        break
            found, _ = driver.build_video()
            frames = [replace(frame, index=indices[frame.index]) for frame in found.frames]
        return self._found_objects.setdefault(key, (found.tracks, frames))

    def remove_journals(self) -> None:
        """Delete this spreader's journals. Call it once their edit is saved."""
        for path in self._journal_paths:
            path.unlink(missing_ok=True)
        if self._journal_directory:
            remove_empty_directories([self._journal_directory])

    def remove_abandoned_journals(self) -> None:
        """Delete the files in the journal directory older than `MAX_JOURNAL_AGE_SECONDS`."""
        for path in self._journal_directory.glob("*.sqlite*") if self._journal_directory else ():
            with suppress(FileNotFoundError):  # A concurrent edit deleted it.
                if time.time() - path.stat().st_mtime > MAX_JOURNAL_AGE_SECONDS:
                    path.unlink()

    def _report_progress(self, frame_count: int) -> None:
        """Add `frame_count` to the frames done, and call `on_progress(done, total)`."""
        self._done_count += frame_count
        self._on_progress(self._done_count, max(self._total_count, self._done_count))

    def _open_journal(self, video: Video, *inputs: object) -> AbstractContextManager[Journal]:
        """Open the journal named by a digest of the video's footage and of `inputs`.

        Without a journal directory, the journal is in memory.
        """
        if self._journal_directory is None:
            return open_journal(Path(":memory:"))
        footage = describe_footage(video)
        encoded = msgspec.msgpack.encode([VERSION, footage and footage.digest, inputs])
        self._journal_directory.mkdir(parents=True, exist_ok=True)
        path = self._journal_directory / f"{hashlib.sha256(encoded).hexdigest()}.sqlite"
        self._journal_paths.add(path)
        return open_journal(path)


def open_footage(video: Video) -> FrameSource:
    """Open the source of `video`. Raise `CarqError`, suggesting --footage, if it has none."""
    if video.source is None:
        name = video.footage.name if video.footage else "its footage"
        raise CarqError(
            f"{video.name}: drawing needs {name}, which has moved or changed; "
            "give it with --footage PATH"
        )
    return open_annotated_source(video)
