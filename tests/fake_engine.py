"""A fake propagation engine, which identifies an object by the blue channel of its color."""

import numpy as np
import torch

from carq_cli.annotations import Frame
from carq_cli.mask import Mask
from carq_cli.ops.shot_boundaries import ShotSignature
from carq_cli.propagation.budget import GPU_BUDGET
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.motion import MotionState
from carq_cli.propagation.state import ObjectState
from carq_cli.segmenters.memory import Follower


def select_color(pixels, color):
    """Return the mask of the pixels with the blue value of `color`. Zero is the background."""
    inside = pixels[..., 2] == color[2]
    return Mask.from_array(inside) if color[2] and inside.any() else None


def sample_color(pixels, prompt):
    if prompt.mask:
        return np.median(pixels[prompt.mask.to_array()], 0).tolist()
    if box := prompt.box:
        return pixels[int(box.top) + 6, int(box.left) + 6].tolist()
    return pixels[int(prompt.points[0].y), int(prompt.points[0].x)].tolist()


def create_object_state(color):
    """Return a state that a journal can store, with `color` in place of the histogram."""
    mask = MaskCrop.from_mask(Mask.from_array(np.ones((2, 2), bool)))
    return ObjectState(MotionState.from_mask(mask), np.array(color))


class FakeEngine(Follower):
    budget, device = GPU_BUDGET, torch.device("cpu")

    def __init__(self):
        self.prompts, self.drawn_prompts, self.frame_indices = [], [], []

    def cache_features(self, decoded_frame):
        pass

    def draw(self, decoded_frame, prompt):
        self.drawn_prompts.append(prompt)
        return select_color(decoded_frame.pixels, sample_color(decoded_frame.pixels, prompt)), 0.9

    def track_frame(self, state, decoded_frame, request):
        pixels, objects = decoded_frame.pixels, state.objects
        self.frame_indices.append(decoded_frame.index)
        state.shot_signature = ShotSignature.from_image(pixels)
        for prompt in request.prompts:
            objects.pop(prompt.id, None)
            if not prompt.is_absent:
                self.prompts.append(prompt)
                objects[prompt.id] = create_object_state(sample_color(pixels, prompt))
        masks = {id: m for id, o in objects.items() if (m := select_color(pixels, o.histogram))}
        for id, object_state in objects.items():
            motion = object_state.motion
            motion.missed_count = 0 if id in masks else motion.missed_count + 1
        return Frame(decoded_frame.index, masks, scores=dict.fromkeys(masks, 0.75))
