"""The categories of a Mask2Former checkpoint, which has no stuff flags and may have no names."""

import re
from collections.abc import Sequence
from pathlib import Path

from carq_cli.annotations import Category
from carq_cli.storage.files import read_toml

CLASS_LISTS_PATH = Path(__file__).with_name("classes.toml")
PLACEHOLDER_NAME_PATTERN = re.compile(r"(label|class)[ _]\d+", re.IGNORECASE)
YOUTUBE_VIS_CLASS_COUNT = 40
VIDEO_CHECKPOINT_MESSAGE = (
    "is a video checkpoint, whose 3D positions carq does not run; give an image checkpoint"
)


def infer_categories(names: Sequence[str], from_model_zoo: bool = False) -> tuple[Category, ...]:
    """Return the categories, with the stuff flags of a published list if most `names` match it.

    With `from_model_zoo`, the checkpoint stores no names, and takes those of the published list of
    its length. Any other checkpoint keeps its own, placeholders such as LABEL_0 included. Raises
    ValueError if `names` may be those of a YouTube-VIS video checkpoint.
    """
    # A video checkpoint's tensors are an image model's, so only the classes identify it.
    if len(names) == YOUTUBE_VIS_CLASS_COUNT and (from_model_zoo or "giant_panda" in names):
        raise ValueError(f"has YouTube-VIS's classes, so it {VIDEO_CHECKPOINT_MESSAGE}")
    if len(names) == YOUTUBE_VIS_CLASS_COUNT and all(
        PLACEHOLDER_NAME_PATTERN.fullmatch(name) for name in names
    ):
        raise ValueError(
            f"has {YOUTUBE_VIS_CLASS_COUNT} unnamed classes, like YouTube-VIS. Either name them "
            f"in the id2label of config.json, or it {VIDEO_CHECKPOINT_MESSAGE}"
        )
    for text in read_toml(CLASS_LISTS_PATH, dict[str, str]).values():
        panoptic = [(x.strip().lstrip("*"), "*" not in x) for x in text.split(",")]
        for published in panoptic, [entry for entry in panoptic if entry[1]]:
            if len(published) != len(names):
                continue
            pairs = list(zip(names, published, strict=True))
            match_count = sum(published_name in name.lower() for name, (published_name, _) in pairs)
            if from_model_zoo or 2 * match_count > len(names):
                return tuple(
                    Category(id, published_name if from_model_zoo else name.strip(), isthing)
                    for id, (name, (published_name, isthing)) in enumerate(pairs, 1)
                )
    return tuple(Category(id, name) for id, name in enumerate(names, 1))
