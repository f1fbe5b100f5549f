"""A frame source that stores its read errors in the result's record."""

from collections.abc import Iterator

from carq_cli.batch.result_directory import ResultDirectory
from carq_cli.media.source import DecodedFrame, FrameSource


class MonitoredSource:
    """Saves `source.incomplete` in the record of `directory` before yielding a later frame.

    A resumed run does not decode the earlier frames again, so it would miss their damage.
    """

    def __init__(self, source: FrameSource, directory: ResultDirectory) -> None:
        self.name, self.path = source.name, source.path
        self.width, self.height, self.seekable = source.width, source.height, source.seekable
        self.incomplete = source.incomplete = directory.record.incomplete
        self._source, self._directory = source, directory

    def pictures(
        self, start: float = 0.0, end: float | None = None, stride: int = 1, after: int = -1
    ) -> Iterator[DecodedFrame]:
        """Yield the frames that the wrapped source's `pictures` yields for these arguments."""
        for decoded_frame in self._source.pictures(start, end, stride, after):
            self._record_damage()
            yield decoded_frame
        self._record_damage()

    def _record_damage(self) -> None:
        """Save the source's `incomplete` message in the record, if it is the first one."""
        if self._source.incomplete and not self.incomplete:
            self.incomplete = self._directory.record.incomplete = self._source.incomplete
            self._directory.save_record()
