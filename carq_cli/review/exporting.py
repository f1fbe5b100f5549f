"""Runs the page's exports, to a directory or to a file for download."""

from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from zipfile import ZIP_DEFLATED, ZipFile

from carq_cli.annotations import Video
from carq_cli.errors import CarqError
from carq_cli.formats import TRAINING_SET_FORMATS
from carq_cli.formats.export import export
from carq_cli.formats.filters import Filters
from carq_cli.labels.filenames import get_directory_name
from carq_cli.review.commands import Export
from carq_cli.review.messages import remove_command_line_advice
from carq_cli.review.workspace import Workspace
from carq_cli.storage.destination import DEFAULT_EXPORT_DIRECTORY
from carq_cli.storage.staging import walk_files


def get_default_directory(video: Video) -> Path:
    """Return the absolute directory under which `carq export` writes `video` by default."""
    return (DEFAULT_EXPORT_DIRECTORY / get_directory_name(video)).absolute()


def export_results(
    command: Export, sources: list[Path], workspace: Workspace, download_directory: Path
) -> tuple[str, Path | None]:
    """Export the results `sources` as `command` says, from the page that shows `workspace`.

    Return a message with the distinct warnings, and the file under `download_directory`, if any.
    """
    if command.val is not None and command.format not in TRAINING_SET_FORMATS:
        raise CarqError(f"{command.format} has no validation split")
    video, warnings = workspace.result.video, list[str]()
    output = Path(command.directory).expanduser() if command.directory else None
    if command.download:
        output = Path(mkdtemp(dir=download_directory), "files")
    elif output == get_default_directory(video):
        output = None
    path = export(
        sources,
        command.format,
        output,
        Filters(classes=command.classes, stride=command.stride),
        overwrite=command.overwrite,
        on_warning=warnings.append,
        val=command.val,
    )
    download_path, summary = None, f"Exported to {path.resolve()}"
    if command.download and output:
        name = "results" if len(sources) > 1 else get_directory_name(video)
        download_path = _pack_files(output, f"{name}-{command.format}.zip")
        summary = f"Exported {download_path.name}"
    lines = dict.fromkeys([summary, *map(remove_command_line_advice, warnings)])
    return "\n".join(lines), download_path


def _pack_files(directory: Path, archive_name: str) -> Path:
    """Return the only file in `directory`, or else replace it with the ZIP file `archive_name`.

    Hidden files, which are carq's manifests and footage paths, are left out.
    """
    names = [file.relative_to(directory) for file in walk_files(directory)]
    names = sorted(name for name in names if not any(part[0] == "." for part in name.parts))
    if len(names) == 1:
        return directory / names[0]
    archive_path = directory.with_name(archive_name)
    with ZipFile(archive_path, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as zip:
        for name in names:
            zip.write(directory / name, name)
    rmtree(directory)
    return archive_path
