"""One open result, with its footage."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock, Timer

from carq_cli import editing
from carq_cli.annotations import Video
from carq_cli.editing.lookup import get_frame_position
from carq_cli.editing.prompt_edits import draw_prompt
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.inspection.quality_checks import Doubt
from carq_cli.mask import Mask
from carq_cli.prompts import Prompt
from carq_cli.results.history import EditHistory
from carq_cli.review.catalog import CatalogEntry
from carq_cli.review.doubt_cache import load_doubts
from carq_cli.review.frame_images import FrameImageReader
from carq_cli.review.models import ModelLoader

DECODE_DELAY_SECONDS = 1.5
"""How long a long result is left undecoded after opening, so that the page's first requests are
answered first."""


class _SingleFrameSpreader(editing.Spreader):
    """Draws on the page's open reader, which avoids a seek in the footage for each click."""

    def __init__(self, models: ModelLoader, images: FrameImageReader) -> None:
        super().__init__()
        self._models, self._images = models, images

    def draw_mask(self, video: Video, prompt: Prompt) -> Mask | None:
        """Return the mask for `prompt` in its frame of the footage."""
        follower = self._models.load_follower()
        return follower.draw(self._images.decode_frame(prompt.frame), prompt)[0]


class Workspace:
    """The open result of `entry`. `footage` and `on_warning` are as in `Result`."""

    def __init__(
        self, entry: CatalogEntry, footage: Path | None, on_warning: WarningCallback
    ) -> None:
        with ExitStack() as stack:
            self.result = stack.enter_context(editing.Result(entry.path, True, footage, on_warning))
            if not self.result.video.frames:
                raise CarqError(f"{self.result.path}: holds no frames")
            self.images = FrameImageReader(self.result.video)
            stack.pop_all()
        self.entry, self.history = entry, EditHistory(self.result.path)
        self._base_revision = time.time_ns() // 1_000_000
        self._doubt_lock = Lock()
        is_decoded = isinstance(self.result.video.frames, list)
        self._decoder = Timer(0 if is_decoded else DECODE_DELAY_SECONDS, self._decode_frames)
        self._decoder.start()

    @property
    def revision(self) -> int:
        """Increases whenever the annotations change, and whenever the result is opened again."""
        return self._base_revision + self.result.revision

    def get_doubts(self) -> list[Doubt]:
        """Return the current doubts. Concurrent calls share one computation."""

        def compute_doubts() -> tuple[Video, list[Doubt]]:
            self._decoder.join()
            self.result.refresh()
            doubts = self.result.doubts()
            return self.result.video, doubts

        with self._doubt_lock:
            return load_doubts(self.entry, compute_doubts)

    def draw_mask(self, prompt: Prompt, models: ModelLoader) -> Mask:
        """Return the whole mask that `--fix`, or `--add` for an unknown id, draws for `prompt`."""
        video = self.result.video
        video = replace(video, frames=[video.frames[get_frame_position(video, prompt.frame)]])
        return draw_prompt(video, prompt, _SingleFrameSpreader(models, self.images))

    def close(self) -> None:
        """Close the footage, and wait until every file of the result has the edits."""
        self._decoder.cancel()
        self._decoder.join()
        self.images.close()
        self.result.close()

    def _decode_frames(self) -> None:
        """Decode the result ahead of its first edit, which reports any damage."""
        with suppress(CarqError):
            self.result.decode_frames()
