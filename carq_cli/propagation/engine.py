"""The step from one frame to the next, for all tracked objects together.

plan regions → encode → attend to memory → decode → resolve overlaps → update memory
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from threading import RLock

import numpy as np
import torch

from carq_cli.annotations import Frame
from carq_cli.checkpoints.sam2 import load_sam2
from carq_cli.devices import select_device
from carq_cli.mask import Mask
from carq_cli.media.source import DecodedFrame
from carq_cli.model.runtime.engine import use_torch_threads
from carq_cli.model.sam2.network import TOKEN_STRIDE
from carq_cli.ops.shot_boundaries import ShotSignature, are_in_same_shot
from carq_cli.prompts import Prompt
from carq_cli.propagation.budget import CPU_BUDGET, GPU_BUDGET, TokenBudget
from carq_cli.propagation.drawing import draw_prompts, select_best_alternative
from carq_cli.propagation.look_alikes import CONTACT_DISTANCE, find_look_alikes, split_merged_masks
from carq_cli.propagation.masks import MaskCrop
from carq_cli.propagation.motion import MotionState
from carq_cli.propagation.overlaps import MIN_KEPT_RATIO, PixelClaim, resolve_claims
from carq_cli.propagation.predictor import (
    EncodedFrame,
    MaskPrediction,
    MaskPredictor,
    MaskQuery,
    MemoryUpdate,
)
from carq_cli.propagation.regions import get_full_frame_region, plan_regions
from carq_cli.propagation.request import StepRequest
from carq_cli.propagation.search import search_objects
from carq_cli.propagation.state import MemoryEntry, ObjectState, TrackerState
from carq_cli.propagation.stationary import StationaryMask

CACHED_FRAME_COUNT = 4
MAX_LOST_OBJECTS = 32
"""Beyond this many, those that have been missing longest are dropped."""
MIN_MEMORY_IOU, MIN_MEMORY_KEPT_RATIO = 0.6, 0.7
"""A memory is reliable with this predicted IoU, if its mask kept this fraction of its pixels."""
PROMPT_PRIORITY, REAPPEARANCE_PRIORITY = 10.0, -3.0
RECOVERED_SCORE = 0.5
"""Stands for the predicted IoU of a part of another object's mask."""
HISTOGRAM_INTERVAL = 3
MASK_LOGIT = 20.0
"""The magnitude of the logits that stand for a binary mask."""


class PropagationEngine:
    def __init__(
        self,
        device: str | torch.device = "auto",
        precision: str = "auto",
        threads: int | None = None,
        budget: TokenBudget | None = None,
    ) -> None:
        """Load SAM. `threads` limits the CPU cores used, and `budget` replaces the device's."""
        sam = load_sam2(select_device(str(device)), precision)
        budget = budget or (GPU_BUDGET if sam.device.type == "cuda" else CPU_BUDGET)
        self.predictor = MaskPredictor(sam, budget)
        self._thread_count = threads or torch.get_num_threads()
        self._frame_cache: deque[EncodedFrame] = deque(maxlen=CACHED_FRAME_COUNT)
        self._lock = RLock()

    @property
    def device(self) -> torch.device:
        return self.predictor.sam.device

    @property
    def budget(self) -> TokenBudget:
        return self.predictor.budget

    def cache_features(self, decoded_frame: DecodedFrame) -> None:
        """Encode a whole frame ahead of `draw`. The last few frames are kept."""
        with self._run_inference():
            frame = self._get_cached_frame(decoded_frame)
            region = get_full_frame_region(frame.size, self.budget)
            self.predictor.encode_regions(frame, [region])

    def draw(self, picture: DecodedFrame, prompt: Prompt) -> tuple[Mask | None, float]:
        """Return the mask for `prompt` in this one frame, and its predicted IoU.

        A mask prompt is returned unchanged, with an IoU of 1. The mask is None if the prompt marks
        an absence or the prediction is empty.
        """
        if prompt.mask or prompt.is_absent:
            return prompt.mask, 1.0
        with self._run_inference():
            frame = self._get_cached_frame(picture)
            prediction = draw_prompts(self.predictor, self.budget, frame, [prompt], {})[prompt.id]
        mask = prediction.mask.to_mask(frame.size) if prediction.mask.area else None
        return mask, prediction.predicted_iou

    def predict_candidates(
        self, decoded_frame: DecodedFrame, query: MaskQuery
    ) -> list[MaskPrediction]:
        """Return all of SAM's candidate masks for `query`. The last region's features are kept."""
        with self._run_inference():
            frame = self._get_cached_frame(decoded_frame)
            return self.predictor.predict_masks(frame, {0: query})[0]

    def track_frame(
        self, state: TrackerState, decoded_frame: DecodedFrame, request: StepRequest
    ) -> Frame:
        """Advance `state` by one frame, and return the masks and their predicted IoUs."""
        frame, objects = EncodedFrame(decoded_frame), state.objects
        budget = self.budget.scale_tokens(request.token_scale)
        for prompt in request.prompts:
            if prompt.is_absent:
                objects.pop(prompt.id, None)
        signature = request.shot_signature or ShotSignature.from_image(decoded_frame.pixels)
        _apply_shot_boundary(state, signature, request.is_same_shot)
        prompts = {prompt.id: prompt for prompt in request.prompts if not prompt.is_absent}
        given = {id: prompt.mask for id, prompt in prompts.items() if prompt.mask}
        tracked = {id: o for id, o in objects.items() if id not in prompts and not o.shot_signature}
        reused = _reuse_stationary_masks(tracked, decoded_frame.pixels, bool(prompts))
        with self._run_inference():
            predictions = draw_prompts(
                self.predictor, budget, frame, [p for p in prompts.values() if not p.mask], objects
            ) | search_objects(
                self.predictor,
                budget.reserve_tokens(len(reused)),
                frame,
                {id: state for id, state in tracked.items() if id not in reused},
                request.detection_boxes,
                state.searches_full_frame,
            )
            claims = {id: _claim_given_mask(mask) for id, mask in given.items()} | {
                id: _claim_prediction(prediction, tracked.get(id))
                for id, prediction in predictions.items()
                if prediction.mask.area
            }
            claims |= {id: _claim_reused_mask(x.mask) for id, x in reused.items()}
            claims, parts = split_merged_masks(claims, tracked)
            masks = resolve_claims(claims)
            # An object that was not found takes its part of a merged mask, and keeps its memory.
            if recovered := {id: part for id, part in parts.items() if id not in masks}:
                claims = {id: claims[id] for id in masks} | recovered
                masks = resolve_claims(claims)
            masks = dict(sorted(masks.items()))
            touching_ids = find_look_alikes(tracked, CONTACT_DISTANCE).keys() & masks.keys()
            contact_centers = {id: claims[id].center for id in touching_ids}
            _count_misses(objects, objects.keys() - masks.keys())
            skipped_ids = reused.keys() | request.skipped_memory_ids
            kept = {id: mask for id, mask in masks.items() if id not in skipped_ids}
            for id in (kept.keys() & tracked.keys() & predictions.keys()) - recovered.keys():
                tracked[id].stationary = StationaryMask.from_prediction(
                    kept[id],
                    predictions[id].predicted_iou,
                    tracked[id].motion.box,
                    decoded_frame.pixels,
                )
            _update_appearance_and_motion(objects, kept, prompts, contact_centers, decoded_frame)
            kept = {id: mask for id, mask in kept.items() if id not in recovered}
            self._update_memory(objects, budget, frame, kept, predictions, prompts)
        scores = {id: prediction.predicted_iou for id, prediction in predictions.items()}
        scores |= {id: stationary.predicted_iou for id, stationary in reused.items()}
        scores |= dict.fromkeys(given, 1.0) | dict.fromkeys(recovered, RECOVERED_SCORE)
        return Frame(
            decoded_frame.index,
            {id: given.get(id) or mask.to_mask(frame.size) for id, mask in masks.items()},
            decoded_frame.time,
            decoded_frame.name,
            scores={id: scores[id] for id in masks},
        )

    @contextmanager
    def _run_inference(self) -> Iterator[None]:
        """Hold the engine's lock, and run the body in inference mode with its thread count.

        CUDA graphs reuse their buffers, and Metal serves one thread, so calls must be serialized.
        """
        with self._lock, use_torch_threads(self._thread_count), torch.inference_mode():
            yield

    def _get_cached_frame(self, decoded_frame: DecodedFrame) -> EncodedFrame:
        """Return the cached frame with the same index and pixels, or cache and return a new one."""
        for frame in self._frame_cache:
            cached = frame.decoded_frame
            if cached.index == decoded_frame.index and np.array_equal(
                cached.pixels, decoded_frame.pixels
            ):
                return frame
        self._frame_cache.append(EncodedFrame(decoded_frame))
        return self._frame_cache[-1]

    def _update_memory(
        self,
        objects: Mapping[int, ObjectState],
        budget: TokenBudget,
        frame: EncodedFrame,
        masks: Mapping[int, MaskCrop],
        predictions: Mapping[int, MaskPrediction],
        prompted_ids: Collection[int],
    ) -> None:
        """Encode `masks`, which are already disjoint, and add each to its object's memory bank.

        The masks of `prompted_ids` are stored as prompts. Any other is marked unreliable if its
        predicted IoU is low, or if it lost too many pixels to other objects.
        """
        # A prompt is encoded again in the region in which its object will be tracked.
        queries = {}
        if any(id in prompted_ids for id in masks):
            targets = {id: objects[id].motion.predict_target() for id in masks}
            regions = plan_regions(targets, frame.size, budget)
            queries = {
                id: MaskQuery(regions[id], mask=masks[id]) for id in masks if id in prompted_ids
            }
        updates = {}
        for id, candidates in self.predictor.predict_masks(frame, queries).items():
            region = queries[id].region
            pixels = masks[id].resample_to_region(region, TOKEN_STRIDE * region.side) > 0.5
            logits = np.where(pixels, MASK_LOGIT, -MASK_LOGIT)
            updates[id] = MemoryUpdate(select_best_alternative(candidates), logits)
        for id in [id for id in masks if id not in updates]:
            updates[id] = MemoryUpdate(
                predictions[id], _suppress_lost_pixels(predictions[id], masks[id])
            )
        for id, (features, pointer) in self.predictor.encode_memories(updates).items():
            prediction, state = updates[id].prediction, objects[id]
            x, y = prediction.region.normalize_points(state.motion.center).tolist()
            is_reliable = id in prompted_ids or (
                prediction.predicted_iou >= MIN_MEMORY_IOU
                and masks[id].area >= MIN_MEMORY_KEPT_RATIO * prediction.mask.area
            )
            entry = MemoryEntry(features, (x, y), is_reliable)
            state.memory.add_entry(entry, pointer, id in prompted_ids)


def _apply_shot_boundary(state: TrackerState, current: ShotSignature, is_same_shot: bool) -> None:
    """Update the shot signature of `state`, and suspend or resume its objects at a cut.

    A cut before the frame `current` suspends every active object, and resumes those whose shot
    it returns to. `is_same_shot` rules out a cut. A blank frame changes nothing.
    """
    previous = state.shot_signature
    if current.is_blank:
        return
    state.shot_signature = current
    if is_same_shot or previous is None or not state.objects or are_in_same_shot(previous, current):
        return
    for object_state in state.objects.values():
        if object_state.shot_signature is None:
            object_state.shot_signature = previous
        elif are_in_same_shot(object_state.shot_signature, current):
            object_state.shot_signature = None


def _reuse_stationary_masks(
    objects: Mapping[int, ObjectState], image: np.ndarray, has_prompts: bool
) -> dict[int, StationaryMask]:
    """Return, by id, the stationary masks of `objects` that hold for `image`. Discard the others.

    None holds if the frame `has_prompts`, which may take pixels from any object.
    """
    for state in objects.values():
        stationary = state.stationary
        if stationary and not (has_prompts or state.missed_count) and stationary.is_reusable(image):
            stationary.reuse_count += 1
        else:
            state.stationary = None
    return {id: state.stationary for id, state in objects.items() if state.stationary}


def _claim_reused_mask(mask: Mask) -> PixelClaim:
    """Return the claim of a stationary object on its last `mask`, as if predicted confidently."""
    claim = _claim_given_mask(mask)
    return replace(claim, logits=np.broadcast_to(MASK_LOGIT, claim.mask.pixels.shape))


def _claim_given_mask(mask: Mask) -> PixelClaim:
    """Return the claim of a prompt's `mask`, which loses no pixel to another object."""
    cropped = MaskCrop.from_mask(mask)
    return PixelClaim(cropped, None, *cropped.moments)


def _claim_prediction(prediction: MaskPrediction, state: ObjectState | None) -> PixelClaim:
    """Return the claim of `prediction` on its pixels, at the position that `state` predicts.

    `state` is None for a prompted object, which is expected where it was drawn and has a higher
    priority. An object that was missed in the previous frame has a lower one.
    """
    mask, logits = prediction.mask, prediction.pixel_logits
    if state is None:
        return PixelClaim(mask, logits, *mask.moments, priority=PROMPT_PRIORITY)
    motion = state.motion
    min_area = max(MIN_KEPT_RATIO * min(mask.area, motion.area), 1)
    priority = REAPPEARANCE_PRIORITY if motion.missed_count else 0
    return PixelClaim(mask, logits, motion.predict_center(), motion.covariance, min_area, priority)


def _count_misses(objects: dict[int, ObjectState], missed_ids: Collection[int]) -> None:
    """Increment the miss count of each of `missed_ids` in `objects`.

    Beyond `MAX_LOST_OBJECTS` of them, those that have been missing longest are deleted.
    """
    for id in missed_ids:
        objects[id].motion.missed_count += 1
    for id in sorted(missed_ids, key=lambda id: (objects[id].missed_count, id))[MAX_LOST_OBJECTS:]:
        del objects[id]


def _update_appearance_and_motion(
    objects: dict[int, ObjectState],
    masks: Mapping[int, MaskCrop],
    prompted_ids: Collection[int],
    contact_centers: Mapping[int, np.ndarray],
    decoded_frame: DecodedFrame,
) -> None:
    """Update the motion and color histogram of `objects` from this frame's `masks`, in place.

    Each of `prompted_ids` is created or reset from its mask, and keeps only its memory bank. Other
    histograms are updated every `HISTOGRAM_INTERVAL` memory updates. `contact_centers` holds the
    expected centroids of the objects that touch a look-alike.
    """
    for id, mask in masks.items():
        if id in prompted_ids:
            state = ObjectState(
                MotionState.from_mask(mask), mask.compute_histogram(decoded_frame.pixels)
            )
            if id in objects:
                state.memory = objects[id].memory
            objects[id] = state
        else:
            objects[id].motion.update_from_mask(mask, contact_centers.get(id))
            if objects[id].memory.update_count % HISTOGRAM_INTERVAL == 0:
                objects[id].update_histogram(mask.compute_histogram(decoded_frame.pixels))


def _suppress_lost_pixels(prediction: MaskPrediction, kept: MaskCrop) -> np.ndarray:
    """Return the prediction's logits, negative where another object won the pixel."""
    if kept.area == prediction.mask.area:
        return prediction.logits
    lost = MaskCrop(prediction.mask.pixels & ~kept.pixels, kept.left, kept.top)
    is_lost = lost.resample_to_region(prediction.region, len(prediction.logits)) > 0.5
    return np.where(is_lost, -MASK_LOGIT / 2, prediction.logits)
