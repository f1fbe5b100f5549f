"""Detects the format of labels, reads them, and pairs them with their footage."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from carq_cli.annotations import Video
from carq_cli.errors import CarqError, UsageError, WarningCallback, ignore_warning
from carq_cli.formats import (
    coco,
    coco_video,
    label_maps,
    labelme,
    mot,
    mots,
    panoptic,
    schema,
    yolo_reader,
)
from carq_cli.formats.cvat import reader as cvat_reader
from carq_cli.formats.discovery import find_label_paths, is_labelme, is_yolo, iter_labelme_files
from carq_cli.formats.label_studio import reader as label_studio_reader
from carq_cli.labels import filenames
from carq_cli.sources import archive, pairing, provenance, video_matching
from carq_cli.sources.image_resolver import ImageResolver

LabelFormat = Literal[
    "coco",
    "coco-video",
    "panoptic",
    "cvat",
    "labelme",
    "label-studio",
    "yolo",
    "mot",
    "mots",
    "png",
]
_EXPECTED_FORMATS = (
    "COCO, COCO-video, panoptic, LabelMe or Label Studio JSON, CVAT XML, MOT or MOTS text, a "
    "directory of YOLO labels or label PNGs, or a zip of one of them"
)


def detect_format(path: Path) -> LabelFormat:
    """Return the format of `path`, a result of `find_label_paths` other than a zip file."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return "labelme" if is_labelme(path) else "yolo" if is_yolo(path) else "png"
    if suffix in (".xml", ".yaml", ".yml"):
        return "cvat" if suffix == ".xml" else "yolo"
    if suffix in (".txt", ".csv", ".tsv"):
        return "mots" if mots.is_mots_text(path) else "mot"
    if suffix != ".json":
        raise CarqError(f"{path}: not annotations; expected {_EXPECTED_FORMATS}")
    file = schema.probe_document(path)
    if isinstance(file, list):
        if any(entry.annotations for entry in file):
            return "label-studio"
        raise CarqError(
            f"{path}: a list has no videos or classes; score results with `carq eval`, "
            "and export from Label Studio as JSON, not JSON-MIN"
        )
    if file.is_panoptic:
        return "panoptic"
    has_images = file.images or any(e.image_id is not None for e in file.annotations or [])
    if file.videos and not has_images:
        return "coco-video"
    if file.images is not None or file.shapes:
        return "labelme" if file.shapes else "coco"
    raise CarqError(f"{path}: has neither `videos` nor `images`; expected {_EXPECTED_FORMATS}")


def _parse_labels(
    label_format: LabelFormat, path: Path, resolver: ImageResolver, with_negatives: bool
) -> list[Video]:
    """Read `path` with the reader for `label_format`."""
    match label_format:
        case "coco":
            return coco.read_coco(path, resolver)
        case "coco-video":
            return coco_video.read_coco_video(path)
        case "panoptic":
            return panoptic.read_panoptic(path)
        case "cvat":
            return cvat_reader.read_cvat(path, resolver)
        case "labelme":
            return labelme.read_labelme(
                [*iter_labelme_files(path)] if path.is_dir() else [path], resolver
            )
        case "label-studio":
            return label_studio_reader.read_tasks(path, resolver)
        case "yolo":
            return yolo_reader.read_yolo(path, resolver, with_negatives)
        case "mot":
            return [mot.read_mot(path, resolver)]
        case "mots":
            return [mots.read_standalone_text(path, resolver.on_warning)]
        case "png":
            return label_maps.read_label_maps(path, resolver)


class LabelFile:
    """The videos read from the label file or directory `path`, before pairing with `footage`."""

    def __init__(
        self,
        path: Path,
        footage: Path | None,
        on_warning: WarningCallback,
        with_negatives: bool = True,
    ) -> None:
        self.path, self.format = path, detect_format(path)
        self.resolver = ImageResolver(
            path, footage, on_warning, has_label_maps=self.format == "png"
        )
        self.videos = [
            self._attach_source(v)
            for v in _parse_labels(self.format, path, self.resolver, with_negatives)
        ]
        self._check_class_names()
        if self.format in ("coco", "labelme", "label-studio", "yolo"):
            self._check_unique_images()

    def _check_class_names(self) -> None:
        """Reject empty class names, except in carq's own results, which have a footage digest."""
        external_videos = [v for v in self.videos if not (v.footage and v.footage.digest)]
        for category in external_videos[0].categories if external_videos else ():
            if not category.name.strip():
                raise CarqError(f"{self.path}: the name of class {category.id} is empty")

    def _check_unique_images(self) -> None:
        """Raise CarqError if two frames refer to the same image file."""
        seen_images: set[tuple[Path, str]] = set()
        for video in self.videos:
            for frame in video.frames:
                if video.source and frame.name and not video.footage:
                    if (video.source, frame.name) in seen_images:
                        raise CarqError(f"{self.path}: two entries label the image {frame.name}")
                    seen_images.add((video.source, frame.name))

    def _attach_source(self, video: Video) -> Video:
        """Return `video` with its split, and with its source if that is found without --footage."""
        video = provenance.attach_source(video, self.path)
        if video.footage and video.footage.digest:
            return video
        if self.format in ("coco", "panoptic") and not video.footage:
            directory = self.path.resolve().parent.name  # train/, but not night-train/
            if split := filenames.infer_split(self.path.stem, directory * directory.isalpha()):
                video = replace(video, info={**video.info, "split": split})
        return (
            video if video.source or self.resolver.footage else self.resolver.attach_source(video)
        )

    def pair_videos(self, class_name: str | None = None) -> list[Video]:
        """Return the videos paired with the footage, if any. `class_name` names their class."""
        videos = self.videos
        if footage := self.resolver.footage:
            videos = video_matching.pair_videos(videos, footage, self.resolver)
        return [self._rename_class(video, class_name) for video in videos] if class_name else videos

    def _rename_class(self, video: Video, name: str) -> Video:
        """Return `video` with its only class called `name`.

        Raise `UsageError` if it has several, or if the format is neither label PNGs nor MOT.
        """
        if self.format not in ("png", "mot") or len(video.categories) > 1:
            raise UsageError(f"{self.path}: has classes of its own, so --class cannot name one")
        return replace(video, categories=[replace(c, name=name) for c in video.categories])


def iter_label_files(
    path: Path,
    footage: Path | None = None,
    on_warning: WarningCallback = ignore_warning,
    with_negatives: bool = True,
) -> Iterator[LabelFile]:
    """Read the label files in `path`, a file, zip or directory, one at a time.

    `footage` is the user's --footage. `with_negatives` includes the images that have no YOLO label
    file, as frames without objects.
    """
    if footage is not None and not footage.exists():
        raise CarqError(f"{footage}: no such file or directory")
    for label_path in find_label_paths(path):
        if label_path.suffix.lower() == ".zip" and label_path.is_file():
            with archive.extract_temporarily(label_path) as directory:
                on_archive_warning = _wrap_archive_warnings(directory, label_path, on_warning)
                label_files = [
                    LabelFile(extracted_path, footage, on_archive_warning, with_negatives)
                    for extracted_path in find_label_paths(directory)
                ]
            yield from label_files
        else:
            yield LabelFile(label_path, footage, on_warning, with_negatives)


def _wrap_archive_warnings(
    directory: Path, zip_path: Path, on_warning: WarningCallback
) -> WarningCallback:
    """Return a callback that replaces `directory` with `zip_path` in each warning."""
    return lambda text: on_warning(text.replace(str(directory), str(zip_path)))


def read_videos(
    path: Path,
    footage: Path | None = None,
    class_name: str | None = None,
    on_warning: WarningCallback = ignore_warning,
) -> list[Video]:
    """Return the videos in `path`, a file, zip or directory, paired with `footage` if it is given.

    `class_name` names the class in formats that store none.
    """
    return [
        video
        for label_file in iter_label_files(path, footage, on_warning)
        for video in label_file.pair_videos(class_name)
    ]


def read_footage_labels(
    path: Path, footage: Path, on_warning: WarningCallback = ignore_warning
) -> Video:
    """Return the labels in `path` that belong to `footage`: a video, an image or a directory.

    They are paired with its frames. An image without a YOLO label file counts as unlabelled.
    """
    # As corrections, images without a label file would erase the objects in those frames.
    found = list(iter_label_files(path, footage, on_warning, with_negatives=False))
    labels = choose_labels(found, path, footage, on_warning)
    is_outdated = footage.is_dir() and pairing.has_outdated_indices(labels)
    return pairing.pair_with_footage(labels, footage) if is_outdated else labels


def choose_labels(
    label_files: list[LabelFile], path: Path, footage: Path, on_warning: WarningCallback
) -> Video:
    """Return the labels of `footage` among `label_files`, read from `path`, paired with it."""
    resolver = ImageResolver(
        path, footage, on_warning, has_label_maps=label_files[0].format == "png"
    )
    return video_matching.select_video(
        [video for label_file in label_files for video in label_file.videos], footage, resolver
    )
