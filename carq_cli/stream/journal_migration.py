"""Migrates the segmenter state in a journal of version 3 to version 4.

The default mode's state is unchanged. The other modes keep their annotated frames and their first
pass, and repeat a later pass that had begun.
"""

import io
from typing import Any

import numpy as np

StoredState = dict[str, Any]
"""As MessagePack decodes it, with each array as the bytes of a `.npy` file."""


def migrate_state(state: StoredState) -> StoredState:
    """Return a version 3 `state` in version 4, with new arrays as NumPy arrays."""
    if "draft" in state:
        return {"draft": state["draft"], "first_index": state["first"]}
    if "reaching" in state:
        return {"forward": _migrate_registry(state["forward"])}
    if "retracing" in state:
        scene = state["scene"]
        objects = {id: _migrate_object(stored) for id, stored in scene["objects"].items()}
        forward = {
            "tracker": {"objects": objects, "shot_signature": scene["glance"]},
            "last_index": state["index"],
            "first_index": state["first"],
            "cuts": state["cuts"],
        }
        return {
            "forward": forward,
            "backward": state["retracing"] and {},
            "visible_ids": state["seen"],
        }
    return state


def _migrate_registry(stored: StoredState) -> StoredState:
    """Convert a version 3 track registry, with its tracker and tracklets, to version 4."""

    def migrate_tracklet(tracklet: StoredState) -> StoredState:
        """Return a version 3 `tracklet` with the field names of version 4."""
        return {
            "first_time": tracklet["born"],
            "last_time": tracklet["supported"],
            "class_votes": tracklet["votes"],
            "top_scores": tracklet["scores"],
            "last_index": tracklet["settled"],
            "gaps": tracklet["gaps"],
        }

    scene = stored["scene"]
    objects = {id: _migrate_object(each) for id, each in scene["objects"].items()}
    return {
        "tracker": {
            "objects": objects,
            "shot_signature": scene["glance"],
            "searches_full_frame": False,
        },
        "active": {id: migrate_tracklet(each) for id, each in stored["live"].items()},
        "ended": {id: migrate_tracklet(each) for id, each in stored["ended"].items()},
        "last_masks": stored["masks"],
        "next_id": stored["next_id"],
        "last_index": stored["index"],
        "shot_starts": stored["shots"],
        "frames_to_keyframe": stored["due"],
        "keyframe_time": stored["key_time"],
        "keyframe_count": stored["keys"],
    }


def _migrate_object(stored: StoredState) -> StoredState:
    """Convert one tracked object's version 3 state to version 4, estimating new motion fields."""
    box, size = _load_array(stored["box"]), _load_array(stored["sides"])
    motion = {
        "box": box,
        "center": (box[:2] + box[2:]) / 2,
        "covariance": np.diag(size**2 / 16),
        "extent": np.concatenate([-size, size]) / 2,
        "size": size,
        "area": stored["area"],
        "thickness": 0.4 * stored["area"] ** 0.5,
        "velocity": stored["velocity"],
        "missed_count": stored["missed"],
    }
    memory = {
        "prompted": [_migrate_memory(entry) for entry in stored["prompted"]],
        "recent": [_migrate_memory(entry) for entry in stored["recent"]],
        "pointers": stored["pointers"],
        "update_count": stored["time"],
    }
    return {
        "motion": motion,
        "histogram": stored["colours"],
        "memory": memory,
        "shot_signature": stored["shot"],
    }


def _migrate_memory(stored: StoredState) -> StoredState:
    """Convert a version 3 memory entry to version 4: square features and a normalized center.

    Version 3 stored a rectangle of tokens, and its offset from the object's center.
    """
    features = _load_array(stored["cells"])
    size = features.shape[1::-1]
    columns, rows = (np.arange(max(size)) * length // max(size) for length in size)
    center = (-_load_array(stored["offset"]) / size).tolist()
    return {
        "features": features[rows][:, columns],
        "center": center,
        "is_reliable": stored["clear"],
    }


def _load_array(stored: bytes) -> np.ndarray:
    """Decode `stored`, the bytes of a `.npy` file."""
    return np.load(io.BytesIO(stored))
