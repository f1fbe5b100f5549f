"""The settings that determine a video's annotations."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, Self, TypedDict, Unpack

from carq_cli.annotations import Task
from carq_cli.errors import UsageError

INPUT_SIZE_RANGE = range(32, 2161)

AnyPath = str | PathLike[str]


def to_tuple(values: AnyPath | Iterable[AnyPath]) -> tuple[str, ...]:
    """Return `values` as a tuple of strings. A single string or path is one item."""
    items = [values] if isinstance(values, str | PathLike) else values
    return tuple(fspath(item) for item in items)


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings`, with the types that the Python API accepts for them."""

    task: Task
    model: AnyPath
    refine: bool
    fast: bool
    classes: str | Iterable[str]
    objects: str | Iterable[str]
    labels: AnyPath | None
    example: str | Iterable[str]
    examples: AnyPath | None
    threshold: float | None
    size: int | None
    start: float
    end: float | None
    stride: int
    precision: str
    benchmark: bool


@dataclass(frozen=True)
class Settings:
    """The options of `carq segment`, under the same names."""

    task: Task = "vis"
    model: str = "coco"
    refine: bool = False
    fast: bool = False
    classes: tuple[str, ...] = ()
    objects: tuple[str, ...] = ()
    """Each `--object`, in the syntax of `prompts.parse_object_spec`."""
    labels: str | None = None
    """The path of labels to use as prompts."""
    threshold: float | None = None
    size: int | None = None
    start: float = 0.0
    end: float | None = None
    stride: int = 1
    precision: str = "auto"
    """`auto` is int8, bfloat16 and key frames on a CPU, and half precision on a GPU. `fp32` is the
    reference."""
    benchmark: bool = False
    """Follow the VIS benchmarks' protocol where the query index is the id: keep the ten best
    (track, class) pairs however low they score, and let their masks overlap."""
    example: tuple[str, ...] = ()
    """Each `--example`, in the syntax of `objects`."""
    examples: str | None = None
    """The path of a result or of labels, whose objects are examples."""

    @classmethod
    def from_keywords(cls, **keywords: Unpack[SettingsKeywords]) -> Self:
        """Create settings from `keywords`, converting paths to strings and lists to tuples."""
        fields: dict[str, Any] = dict(keywords)
        for name in "classes", "objects", "example":
            fields[name] = to_tuple(fields.get(name) or ())
        for name in "model", "labels", "examples":
            if fields.get(name) is not None:
                fields[name] = fspath(fields[name])
        return cls(**fields)

    def __post_init__(self) -> None:
        """Raise `UsageError` for the first invalid or conflicting setting."""
        for is_invalid, message in [
            (self.task not in ("vis", "vps", "mots"), "--task must be vis, vps or mots"),
            (self.refine and self.fast, "--refine and --fast cannot be combined"),
            (
                self.has_prompts and self.has_examples,
                "--example and --examples cannot be combined with --object or --labels",
            ),
            (not 0 <= (self.threshold or 0) <= 1, "--threshold must be between 0 and 1"),
            (
                self.size is not None and self.size not in INPUT_SIZE_RANGE,
                f"--size must be between {INPUT_SIZE_RANGE[0]} and {INPUT_SIZE_RANGE[-1]}",
            ),
            (not self.start >= 0, "--start cannot be negative"),
            (self.end is not None and not self.end > self.start, "--end must be after --start"),
            (self.stride < 1, "--stride must be at least 1"),
            (self.precision not in ("auto", "fp32"), "--precision must be auto or fp32"),
        ]:
            if is_invalid:
                raise UsageError(message)

    @property
    def has_prompts(self) -> bool:
        """Whether the user's prompts select the objects, so that no detector runs."""
        return bool(self.objects) or self.labels is not None

    @property
    def has_examples(self) -> bool:
        """Whether the user's examples define the classes, so that `model` does not run."""
        return bool(self.example) or self.examples is not None
