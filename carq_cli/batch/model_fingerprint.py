"""Checks whether a model is the one that made a result."""

from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open

from carq_cli.results.record import ResultRecord
from carq_cli.settings import Settings
from carq_cli.storage.digests import compute_stat_digest
from carq_cli.storage.files import quote_path, unquote_path

BUILT_IN_MODEL = Settings.model


def compute_model_stamp(model: str) -> str:
    """Return the name of `model` and the stat digest of its files, without loading PyTorch."""
    return f"{quote_path(model)} {compute_stat_digest(_list_model_files(model))}"


def is_same_model(record: ResultRecord, model: str, get_fingerprint: Callable[[], str]) -> bool:
    """Return whether `model` made the result of `record`.

    `get_fingerprint` loads the model, so it is called only if the file metadata differs.
    """
    recorded_name = record.model_stamp.split(" ")[0]
    # An upgrade may change the built-in model, which does not invalidate finished results.
    if record.model_stamp == compute_model_stamp(model) or recorded_name == model == BUILT_IN_MODEL:
        return True
    if record.model_fingerprint:
        return get_fingerprint() == record.model_fingerprint
    # A record migrated from version 1 has no fingerprint. Compare the names, and require a
    # checkpoint of that version.
    checkpoints = (file for file in _list_model_files(model) if file.suffix == ".safetensors")
    return unquote_path(recorded_name).name == Path(model).name and all(
        map(_is_version_1_checkpoint, checkpoints)
    )


def _list_model_files(model: str) -> list[Path]:
    """Return the file `model`, or the files directly in it; none for a built-in or hub name."""
    path = Path(model)
    return (
        [] if model == BUILT_IN_MODEL else sorted(f for f in (path, *path.glob("*")) if f.is_file())
    )


def _is_version_1_checkpoint(checkpoint: Path) -> bool:
    """Return whether the safetensors metadata `carq` of `checkpoint` is "1" or missing."""
    with safe_open(checkpoint, "numpy") as file:
        return bool((file.metadata() or {}).get("carq", "1") == "1")
