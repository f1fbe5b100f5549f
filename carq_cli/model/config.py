"""The configuration that a checkpoint stores with its weights.

Field names are stored keys, and their order is part of a network's fingerprint.
"""

from typing import Annotated, Any, Literal

import msgspec

from carq_cli.annotations import Category

WindowScale = Annotated[float, msgspec.Meta(ge=1, le=4)]
WindowMargin = Annotated[int, msgspec.Meta(ge=1, le=64)]
Count = Annotated[int, msgspec.Meta(ge=1, le=8192)]


class BaseModelReference(msgspec.Struct, frozen=True):
    """Identifies the pretrained model whose tensors a checkpoint omits."""

    name: str
    revision: str
    digest: str
    """A hash of its biases, which verifies a local copy."""


class LinearProbeConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The sizes of one `LinearProbe`."""

    known: Count
    """The number of thing classes before this fine-tuning."""
    taught: Count
    """The number of thing classes in the fine-tuning data."""
    finder: bool = False
    """Whether the probe has a `DenseDetector`."""
    crop_classifier: bool | msgspec.UnsetType = msgspec.UNSET
    """Whether it has a `CropClassifier`. Unset is false, and keeps a version 2 fingerprint."""


class PropagatorConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The sizes of a `Propagator`."""

    context: Annotated[int, msgspec.Meta(ge=1, le=64)] = 2
    """T: the number of frames whose detections a propagated query attends to."""
    dim: Count = 32
    blocks: Count = 2


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A network's architecture and classes. The defaults are the paper's ResNet-50 model."""

    family: Literal["mask2former", "detr", "dinov2"] = "mask2former"
    base: BaseModelReference | None = None
    preset: Literal["paper", "image", "small", "detr", "dinov2"] = "paper"
    """The name of its training defaults in training/presets.toml."""
    categories: tuple[Category, ...] = ()
    encoder: dict[str, Any] = {}
    """The family's settings for its backbone and pixel decoder."""

    lessons: tuple[LinearProbeConfig, ...] = ()
    """One linear probe for each time that a `detr` model was fine-tuned."""

    queries: Count = 100
    """N: the number of queries."""
    dim: Count = 256
    """C: the number of channels in a query."""
    heads: Count = 8
    ffn: Count = 2048
    blocks: Count = 9
    context: Annotated[int, msgspec.Meta(ge=1, le=64)] = 2
    """T: the number of frames that cross-attention attends to."""
    positions: Literal["relative", "absolute", "both"] = "relative"
    """`both` keeps an image checkpoint's absolute encodings, and adds a zero-initialized table."""
    grid: tuple[Count, Count] = (24, 40)
    """Hmax and Wmax of the table of relative positions."""
    propagate: Literal["all", "none"] = "all"
    skip: Annotated[int, msgspec.Meta(ge=0)] = 1
    """l: the number of initial blocks that a propagated query skips."""

    identity: Literal["query", "tracks"] = "query"
    """Whether an object's id is its query's index, or is held by the propagator's queries."""
    propagator: PropagatorConfig | None = None
    """Used if `identity` is `tracks`. None selects the default model's propagator."""
    reliable_side: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The classifier's odds are lowered in proportion to a box's side below this many pixels."""
    mask_window: tuple[WindowScale, WindowMargin] | msgspec.UnsetType = msgspec.UNSET
    """The factor on a box's size, and the margin in pixels, of the window in which a `detr` model
    predicts its mask. If unset, it is not stored, so the fingerprint of a version 2 model holds."""
    size: Annotated[int, msgspec.Meta(ge=1, le=2160)] | None = None
    """Short side of the network's input. None scales every frame to the area of 854×480."""

    def to_json(self) -> bytes:
        """Return the JSON that a checkpoint stores and that the network's fingerprint hashes."""
        categories = [category.to_dict() for category in self.categories]
        return msgspec.json.encode(msgspec.structs.replace(self, categories=categories))
