"""Parses the job, the task or the project's tasks in CVAT's `<meta>` element."""

import re
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

import msgspec

from carq_cli.formats import schema
from carq_cli.labels.image_labels import ImageLabels
from carq_cli.labels.shapes import Size


class _TaskFields(msgspec.Struct):
    name: str | None = None
    source: str | None = None
    mode: str | None = None
    subset: str = ""
    size: schema.Index = 0
    start_frame: schema.Index = 0
    stop_frame: schema.Index = 0
    frame_filter: str = ""
    width: schema.Index = 0
    height: schema.Index = 0


@dataclass
class CvatTask:
    """A task's metadata, and the labels read for it so far."""

    name: str | None = None
    source: str | None = None
    is_video: bool = False
    subset: str = ""
    size: Size | None = None
    start: int = 0
    stop: int | None = None
    step: int = 1
    offset: int = 0
    """The task's first frame number: a project numbers frames consecutively within a subset."""
    images: dict[int, ImageLabels] = field(default_factory=dict)
    """The labels by frame index in the task's footage."""
    reviewed_frames: set[int] = field(default_factory=set)
    """The indices of frames that a user is known to have reviewed."""
    deleted_ranges: set[range] = field(default_factory=set)
    """The frame ranges that a fully exported track skips while it is visible."""
    is_interpolated: dict[int, bool] = field(default_factory=dict)
    """By frame index, whether CVAT interpolated all of the frame's track shapes."""
    has_uploads: bool = False
    """Whether any shape came from a model or an uploaded file, and is unedited."""

    def to_frame_index(self, number: int) -> int:
        """Convert the file's frame `number` to a frame index in the task's footage."""
        if not self.images and number < self.offset + self.start:
            self.offset = 0  # This file restarts frame numbers in each task.
        if number < self.offset:
            raise ValueError(f"frame {number} belongs to an earlier task")
        return number - self.offset


def parse_tasks(meta: Element) -> dict[str | None, CvatTask]:
    """Return the tasks in `meta` by `task_id`. The key is None unless the file is a project."""
    if not (elements := meta.findall("project/tasks/task")):
        task_element = [*meta.findall("task"), *meta.findall("job"), Element("task")][0]
        return {None: _build_task(_read_fields(meta) | _read_fields(task_element))}
    tasks: dict[str | None, CvatTask] = {}
    subset_ends: dict[str, int] = {}
    for element in elements:
        task = tasks[element.findtext("id")] = _build_task(_read_fields(element))
        task.offset = subset_ends.get(task.subset, 0)
        subset_ends[task.subset] = task.offset + (task.stop or 0) + task.step
    return tasks


def _read_fields(element: Element) -> dict[str, str]:
    """Return the non-empty text of each child of `element` and of its `<original_size>`, by tag."""
    children = [*element, *element.iterfind("original_size/*")]
    return {child.tag: text for child in children if (text := (child.text or "").strip())}


def _build_task(values: dict[str, str]) -> CvatTask:
    """Build a task without labels from `values`, the text of its XML fields by tag."""
    fields = msgspec.convert(values, _TaskFields, strict=False)
    step = int((re.findall(r"step\s*=\s*([1-9]\d{0,8})", fields.frame_filter) or [1])[0])
    return CvatTask(
        fields.name,
        fields.source,
        fields.mode == "interpolation",
        fields.subset,
        (fields.width, fields.height) if fields.width and fields.height else None,
        fields.start_frame,
        fields.start_frame + (fields.size - 1) * step if fields.size else fields.stop_frame or None,
        step,
    )
