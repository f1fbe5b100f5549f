"""Renaming of another project's tensor keys to carq's."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor


def rename_tensors(
    tensors: Mapping[str, Tensor], rules: Sequence[tuple[str, str]]
) -> dict[str, Tensor]:
    """Return `tensors` with each (pattern, replacement) in `rules` applied to the keys in order."""
    renamed, patterns = {}, [(re.compile(pattern), replacement) for pattern, replacement in rules]
    for name, tensor in tensors.items():
        for pattern, replacement in patterns:
            name = pattern.sub(replacement, name)
        renamed[name] = tensor
    return renamed
