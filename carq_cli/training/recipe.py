"""The recipe, which holds every setting of a training run, and its resolution from presets."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from carq_cli.annotations import Task
from carq_cli.errors import UsageError
from carq_cli.storage.files import read_json, read_toml, wrap_read_errors
from carq_cli.training.recipe_migration import migrate_recipe

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
NetworkPart = Literal[
    "encoder",
    "decoder",
    "propagation",
    "classifier",
    "crop classifier",
    "finder",
    "mask head",
    "stuff head",
]
AbsentObjectPolicy = Literal["ignore", "no-object", "keep-class"]

PRESETS_PATH = Path(__file__).with_name("presets.toml")
PAPER_DATASETS = {"vis": "ovis", "vps": "cityscapes-vps", "mots": "kitti-mots"}


class RecipeSection(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base class of a recipe's tables. Field names are the keys of users' recipe files."""

    pass


class SamplingConfig(RecipeSection, frozen=True):
    """The `[sampling]` table: how training samples are drawn and augmented."""

    clips: PositiveInt = 2
    """Clips per sample. Each clip starts from the output queries of the previous one."""
    reach: PositiveInt = 20
    """The length, in labelled frames, of the window that a sample's frames are drawn from."""
    sizes: tuple[Annotated[int, msgspec.Meta(ge=32, le=2160)], ...] = ()
    """Short sides to draw from, in pixels. If empty, the network's inference size is used."""
    flip: bool = True
    zoom: Annotated[float, msgspec.Meta(ge=1, le=4)] = 1.0
    """The maximum factor by which the image is scaled up or down. It is also translated."""
    degrade: bool = False
    """Apply random color gains and a slight blur."""
    motion: Fraction = 0.15
    """The camera and object motion simulated on a still image, as a fraction of its size."""
    movers: NonNegativeInt = 2
    """The maximum number of moving copies of objects that are pasted onto a still image, or
    with `crop`, onto any sample."""
    crop: Annotated[int, msgspec.Meta(ge=0, le=2160, multiple_of=32)] = 0
    """The side, in input pixels, of a square that is cropped around an object. 0 is no crop."""
    rotate: Annotated[float, msgspec.Meta(ge=0, le=180)] = 0.0
    """With `crop`, the maximum rotation in degrees of a crop and of each pasted copy."""
    composite: bool = False
    """For `propagation`, simulate occluders, and overlay clips that have few objects."""
    pool: NonNegativeInt = 0
    """The number of samples whose frozen encoder features are cached. 0 disables the cache."""
    views: PositiveInt = 8
    """The maximum number of cached samples per labelled frame."""


class LossConfig(RecipeSection, frozen=True):
    """The `[loss]` table. The float fields are the weights of the loss terms."""

    classes: NonNegativeFloat = 2.0
    no_object: NonNegativeFloat = 0.1
    bce: NonNegativeFloat = 5.0
    dice: NonNegativeFloat = 5.0
    giou: NonNegativeFloat = 2.0
    stuff: NonNegativeFloat = 1.0
    anchors: NonNegativeFloat = 5.0
    unlabelled: Literal["ignore", "background"] = "ignore"
    """How unlabelled pixels are treated in a user's dataset that has stuff classes."""
    points: PositiveInt = 12544
    absent: AbsentObjectPolicy = "ignore"
    """The class target of an object in a clip that it is absent from: unsupervised (the paper's
    modified loss), no-object, or its own class. The last two also make its target mask empty."""


class Recipe(RecipeSection, frozen=True):
    """The settings of a training run. The defaults are those of the paper."""

    task: Task = "vis"
    dataset: str = ""
    root: str | None = None
    model: str = "coco"
    objective: Literal["clips", "frames", "propagation"] = "clips"
    keep_classes: bool = False
    """Keep the classes of the initial model in addition to the dataset's."""
    network: dict[str, Any] = {}
    """Overrides of `ModelConfig` fields."""
    parts: Annotated[tuple[NetworkPart, ...], msgspec.Meta(min_length=1)] = (
        "encoder",
        "decoder",
        "propagation",
        "classifier",
        "mask head",
    )
    sampling: SamplingConfig = SamplingConfig()
    loss: LossConfig = LossConfig()

    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    steps: PositiveInt = 10000
    min_epochs: NonNegativeInt = 0
    """Epochs over the labelled frames to complete, regardless of `steps` and `patience`."""
    steps_per_frame: NonNegativeInt = 0
    """For `frames`, the maximum number of steps per labelled frame, unless a dense detector or the
    stuff head is trained. 0 is no limit."""
    probe_samples: PositiveInt | None = None
    """For `frames`, the number of samples that the linear probe is fitted to. If None, a new run
    derives it from the data and `steps`, and stores it."""
    batch: PositiveInt = 8
    """Samples per step, summed over all processes and microbatches."""
    accumulate: PositiveInt = 1
    """The minimum number of microbatches per process and step. It grows if memory runs out."""
    rate: NonNegativeFloat = 1e-4
    rates: dict[str, NonNegativeFloat] = msgspec.field(default_factory=lambda: {"trunk": 0.1})
    """Learning rate multipliers, by parameter name prefix."""
    weight_decay: NonNegativeFloat = 0.05
    max_norm: Annotated[float, msgspec.Meta(gt=0)] = 0.01
    warmup: NonNegativeInt = 0
    drops: tuple[PositiveInt, ...] = ()
    """Steps at which the learning rate is divided by 10."""
    anneal: Fraction = 0.0
    """The final fraction of the run over which the learning rate decays linearly to zero."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    validation: str | None = None
    """The dataset to hold back. By default, the dataset's own validation split."""
    hold_back: Annotated[float, msgspec.Meta(ge=0, le=0.5)] = 0.2
    """The fraction of a user's dataset to hold back if there is no validation dataset."""
    check_every: PositiveInt = 200
    """Steps between evaluations of the held-back loss."""
    patience: NonNegativeInt = 5
    """Stop after this many evaluations without improvement. 0 disables early stopping, and keeps
    the weights of the last step."""
    validate_every: NonNegativeInt = 2000
    """Steps between validations. The final model is validated too. 0 disables validation."""
    save_seconds: NonNegativeFloat = 60.0
    workers: NonNegativeInt | None = None
    """The number of data loader processes. The default is 0 on a CPU and 4 on a GPU."""

    def compute_rate_factor(self, completed_steps: int) -> float:
        """Return the learning rate multiplier for the step that follows `completed_steps`."""
        warmup_factor = (completed_steps + 1) / max(self.warmup, 1)
        anneal_factor = (self.steps - completed_steps) / max(self.anneal * self.steps, 1)
        return min(warmup_factor, anneal_factor, 1) * 0.1 ** sum(
            completed_steps >= drop for drop in self.drops
        )


def merge_tables(*tables: dict[str, Any]) -> dict[str, Any]:
    """Merge the dictionaries in `tables` recursively. Later values take precedence."""
    merged: dict[str, Any] = {}
    for table in tables:
        for key, value in table.items():
            is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge_tables(merged[key], value) if is_nested else value
    return merged


def read_recipe(path: Path) -> dict[str, Any]:
    """Read and validate the fields that the TOML or JSON file at `path` sets."""
    fields = migrate_recipe(
        (read_json if path.suffix == ".json" else read_toml)(path, dict[str, Any])
    )
    with wrap_read_errors(path):
        msgspec.convert(fields, Recipe)
    return fields


def resolve_recipe(options: dict[str, Any], config_path: Path | None = None) -> Recipe:
    """Build a recipe from `options`, the file at `config_path` and the presets.

    The order of precedence is `options` (except None values), the file, the dataset's preset, the
    model's preset.
    """
    from carq_cli.checkpoints.load import read_model_preset

    set_options = {key: value for key, value in options.items() if value is not None}
    if "steps" in set_options:  # It also overrides the limit in a run's stored recipe.
        set_options.setdefault("steps_per_frame", 0)
    fields = merge_tables(read_recipe(config_path) if config_path else {}, set_options)
    presets = read_toml(PRESETS_PATH, dict[str, dict[str, dict[str, Any]]])
    try:
        unresolved = msgspec.convert(fields, Recipe)
        dataset = unresolved.dataset or PAPER_DATASETS.get(fields.get("task", ""), "")
        fields = merge_tables(presets["dataset"].get(dataset, {}), fields, {"dataset": dataset})
        if "task" not in fields:
            raise UsageError("give --task vis, vps or mots")
        preset_name = read_model_preset(fields.get("model", unresolved.model))
        preset = merge_tables(
            presets["model"][preset_name], presets["both"].get(f"{preset_name} {dataset}", {})
        )
        if "objective" in fields and unresolved.objective != preset.get("objective", "clips"):
            preset = presets["objective"].get(unresolved.objective, {})
        # An explicit `steps` applies regardless of the frame count.
        if "steps" in fields:
            preset = preset | {"min_epochs": 0, "steps_per_frame": 0}
        return msgspec.convert(merge_tables(preset, fields), Recipe)
    except msgspec.ValidationError as error:
        raise UsageError(str(error)) from error
