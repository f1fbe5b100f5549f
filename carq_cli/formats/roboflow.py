"""The index files that let rf-detr load a split COCO set, which it expects in Roboflow's layout."""

from pathlib import Path

import msgspec

INDEX_NAME = "_annotations.coco.json"


def write_index(coco_path: Path) -> None:
    """Write the index file that rf-detr opens for `coco_path`, which is `<split>/coco.json`.

    Its `file_name` values are relative to its own directory, so no image is stored twice.
    """
    directory, prefix = coco_path.parent, "images/"
    if directory.name == "val":
        directory, prefix = directory.with_name("valid"), "../val/images/"
    document = msgspec.json.decode(coco_path.read_bytes(), type=dict[str, msgspec.Raw])
    images = msgspec.json.decode(document["images"])
    for image in images:
        image["file_name"] = prefix + image["file_name"]
    directory.mkdir(exist_ok=True)
    (directory / INDEX_NAME).write_bytes(msgspec.json.encode({**document, "images": images}))


def is_copy_directory(directory: Path) -> bool:
    """Return whether `directory` is a `valid/` that only indexes the files of `val/`."""
    return (
        directory.name == "valid"
        and (directory.with_name("val") / "coco.json").is_file()
        and [path.name for path in directory.glob("[!.]*")] == [INDEX_NAME]
    )
