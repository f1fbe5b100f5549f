"""Loads a model once, and annotates frame sources with it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from carq_cli.annotations import Video
from carq_cli.devices import select_device
from carq_cli.media.source import FrameSource
from carq_cli.model.network import Network
from carq_cli.segmenters import Segmenter
from carq_cli.segmenters.examples.collection import ExampleSet
from carq_cli.settings import Settings
from carq_cli.stream.driver import Driver
from carq_cli.stream.journal import open_journal
from carq_cli.stream.segmenter_factory import create_segmenter


class Annotator:
    """Annotates any number of sources with one loaded model."""

    def __init__(
        self,
        settings: Settings = Settings(),
        device: str = "auto",
        network: Network | None = None,
        threads: int | None = None,
        segmenter: Segmenter[Any] | None = None,
        example_set: ExampleSet | None = None,
    ) -> None:
        """Load the model of `settings` on `device`, limited to `threads` CPU threads.

        `network` replaces `settings.model`, and `segmenter` the segmenter that `settings` select.
        Without `example_set`, the frames of `settings.example` are read in the first source.
        """
        self.settings, self.device = settings, select_device(device)
        threads = threads or torch.get_num_threads()
        self.segmenter = segmenter or create_segmenter(
            settings, self.device, network, threads, example_set
        )
        self.categories = self.segmenter.categories

    @property
    def fingerprint(self) -> str:
        """A digest of the model's config and weights."""
        return self.segmenter.fingerprint

    @contextmanager
    def open_driver(self, source: FrameSource, journal: Path | None = None) -> Iterator[Driver]:
        """Yield a driver for `source`, which saves to and resumes from the file `journal`."""
        with open_journal(journal) as opened:
            yield Driver(self.segmenter, self.settings, source, opened, self.device)

    @contextmanager
    def annotate(
        self,
        source: FrameSource,
        journal: Path | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> Iterator[Video]:
        """Annotate `source`, and yield the result, which stays valid after the `with` block.

        Work is saved to and resumed from the file `journal`, if given. `progress` is called with
        the number of frames done.
        """
        report_progress = progress or (lambda done: None)
        with self.open_driver(source, journal) as driver:
            report_progress(driver.progress)
            with closing(driver.run_steps()) as steps:
                for _ in steps:
                    report_progress(driver.progress)
            driver.journal = driver.journal.copy_to_temporary()
        yield driver.build_video()[0]
