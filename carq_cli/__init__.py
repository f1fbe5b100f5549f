"""Video annotation: a mask, a class and a stable id for every object in every frame.

The names in `__all__` are the Python API, which docs/api.md describes. Each is imported on first
use, so that importing the package loads neither NumPy nor PyTorch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Dependencies read these when they are imported, so they are set before anything else.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0"
)

__all__ = [
    "CarqError",
    "Category",
    "Frame",
    "Mask",
    "Outcome",
    "Progress",
    "Track",
    "TrackedFrame",
    "Video",
    "export",
    "read",
    "segment",
    "track",
]

if TYPE_CHECKING:
    from carq_cli.annotations import Category, Frame, Track, TrackedFrame, Video
    from carq_cli.api import export, track
    from carq_cli.batch import Outcome, Progress, segment
    from carq_cli.errors import CarqError
    from carq_cli.formats import read
    from carq_cli.mask import Mask
else:
    _EXPORTS_BY_MODULE = {
        "annotations": ("Category", "Frame", "Track", "TrackedFrame", "Video"),
        "api": ("export", "track"),
        "batch": ("Outcome", "Progress", "segment"),
        "errors": ("CarqError",),
        "formats": ("read",),
        "mask": ("Mask",),
    }

    def __getattr__(name: str) -> object:
        """Import and return the public attribute `name` from the module that defines it."""
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
