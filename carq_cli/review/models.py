"""Loads the page's models on first use, so that the page opens immediately."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import TYPE_CHECKING

from carq_cli.annotations import Task, Video
from carq_cli.media.frames import open_annotated_source
from carq_cli.settings import Settings

if TYPE_CHECKING:
    from carq_cli.segmenters.memory import Follower


class ModelLoader:
    """Loads SAM and the model `detector` on `device`. `follower` is an already loaded SAM."""

    def __init__(
        self, detector: str = "coco", device: str = "auto", follower: "Follower | None" = None
    ) -> None:
        self._detector, self._device, self._follower = detector, device, follower
        self._load_lock = Lock()

    @property
    def is_follower_loaded(self) -> bool:
        """Whether `load_follower` returns immediately."""
        return self._follower is not None

    def load_follower(self) -> "Follower":
        """Return the SAM tracker, loading it on the first call."""
        with self._load_lock:
            if self._follower is None:
                from carq_cli.segmenters.memory import Follower

                self._follower = Follower(self._device)
            return self._follower

    @contextmanager
    def detect_objects(
        self, video: Video, task: Task, on_progress: Callable[[int, int], None]
    ) -> Iterator[Video]:
        """Yield the detector's annotations for `task`, on exactly the frames of `video`."""
        with self._load_lock:  # Two threads must not import torch at once.
            from carq_cli.stream.annotator import Annotator

        annotator = Annotator(Settings(task=task, model=self._detector), self._device)
        source, total = open_annotated_source(video), len(video.frames)
        with annotator.annotate(source, None, lambda done: on_progress(done, total)) as detected:
            yield detected
