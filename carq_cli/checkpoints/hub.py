"""Pretrained models from the Hugging Face hub, or from a local copy."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from carq_cli.errors import CarqError

MODEL_FILENAMES = ("config.json", "model.safetensors")
COMMON_DIRECTORY_NAMES = {
    "run",
    "runs",
    "carq-out",
    "checkpoints",
    "model",
    "models",
    "out",
    "output",
    "weights",
}
MODEL_FILE_SUFFIXES = {".safetensors", ".pkl", ".json", ".onnx", ".pt", ".pth", ".bin", ".ckpt"}


def is_hub_name(model: str) -> bool:
    """Return whether `model` is a hub name of the form `owner/name`.

    A name that resembles a mistyped local path is not one, so that it is never sent to the hub.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", model):
        return False
    path = Path(model)
    if (
        path.parent.is_dir()
        or path.parent.name.lower() in COMMON_DIRECTORY_NAMES
        or path.suffix in MODEL_FILE_SUFFIXES
    ):
        return False
    similar = get_close_matches(path.parent.name, [entry.name for entry in Path().iterdir()])
    return not any(Path(directory, path.name).exists() for directory in similar)


def describe_download_error(error: BaseException) -> str:
    """Return the root cause of `error` on one line. The hub's client wraps it in a generic one."""
    while error.__cause__:
        error = error.__cause__
    # The query string of a signed URL is long, and grants access.
    message = re.sub(r"(https?://[^\s?]+)\?[^\s']+", r"\1", str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {message}"


def download_file(repository: str, filename: str, revision: str | None = None) -> Path:
    """Return the path of `filename` from `repository` at `revision`, in the hub's cache.

    A cached file needs no network request.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, filename, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(repository, filename, revision=revision))


@dataclass(frozen=True)
class PretrainedModel:
    """A model repository on the hub, optionally pinned to a revision."""

    name: str
    revision: str | None = None
    environment_variable: str | None = None
    """The variable that may hold the directory of a local copy."""

    def fetch_directory(self) -> Path:
        """Return a directory that holds `MODEL_FILENAMES`, and download any that are not cached."""
        variable = self.environment_variable
        if variable and (local_copy := os.environ.get(variable)):
            if missing := [
                name for name in MODEL_FILENAMES if not Path(local_copy, name).is_file()
            ]:
                raise CarqError(f"{local_copy}: ${variable} names it, but it has no {missing[0]}")
            return Path(local_copy)

        try:
            paths = [download_file(self.name, name, self.revision) for name in MODEL_FILENAMES]
        except Exception as error:  # The hub's and its HTTP client's errors share no base.
            instruction = f"set ${variable} to" if variable else "give --model"
            raise CarqError(
                f"cannot download {self.name} ({describe_download_error(error)}). To work "
                f"offline, copy {' and '.join(MODEL_FILENAMES)} from "
                f"https://huggingface.co/{self.name} into a directory and {instruction} that "
                "directory"
            ) from error
        return paths[-1].parent


DETR = PretrainedModel(
    "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", "CARQ_DETR"
)
SAM = PretrainedModel(
    "facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5", "CARQ_SAM"
)
DINOV2 = PretrainedModel(
    "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", "CARQ_DINOV2"
)
