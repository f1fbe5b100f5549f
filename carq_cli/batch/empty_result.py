"""A result with frames and no objects, for labelling a video without a detector."""

from pathlib import Path
from uuid import uuid4

from carq_cli.annotations import Frame, Video
from carq_cli.batch.job import MAIN_FORMAT
from carq_cli.batch.output_directory import claim_result_directory
from carq_cli.batch.result_directory import MAIN_FILE
from carq_cli.errors import CarqError, WarningCallback, ignore_warning
from carq_cli.media.frames import open_source
from carq_cli.media.pipe import is_pipe
from carq_cli.media.video import VideoSource


def create_empty_result(
    input: Path, output: Path, on_warning: WarningCallback = ignore_warning
) -> Path:
    """Write a result without tracks for `input` under `output`, and return its directory.

    The directory is the one that `carq segment` would use. An existing result is left unchanged.
    """
    if is_pipe(input):
        raise CarqError(f"{input}: a pipe cannot be read again; save it to a file")
    source = open_source(input)
    with claim_result_directory(output, input, timeout=1) as directory:
        if not directory.is_empty():
            if directory.record.has_input_changed(input):
                raise CarqError(f"{input}: {directory.path} holds results made before it changed")
            if not directory.has_format(MAIN_FORMAT):
                raise CarqError(
                    f"{directory.path}: is unfinished; run carq segment again to finish it"
                )
            return directory.path
        if isinstance(source, VideoSource):
            frames = [Frame(index, {}, time) for index, time in source.list_frame_times()]
        else:
            frames = [Frame(p.index, {}, p.time, p.name) for p in source.pictures()]
        info = {"by_hand": True}
        video = Video(
            source.name, source.width, source.height, [], {}, frames, input, info, source.incomplete
        )
        directory.reject_untracked_files([MAIN_FILE])
        directory.clear_results(on_warning)
        record = directory.record
        record.job, record.by_hand = uuid4().hex, True
        record.record_input(input)
        record.update_summary(video)
        directory.write_format(MAIN_FORMAT, video, False, on_warning, on_warning)
    return directory.path
