"""The published SAM 2.1 video model, as `transformers` runs it."""

import time
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from carq_cli.checkpoints.hub import SAM
from carq_cli.mask import Mask
from carq_cli.model.preprocessing import PIXEL_MEAN, PIXEL_STD
from carq_cli.prompts import Prompt

RESOLUTION = 1024
FULL_MEMORY_FRAME = 16


class PublishedModel:
    """In bfloat16 on a GPU, and in float32 on a CPU."""

    def __init__(self, device: str) -> None:
        from transformers import Sam2VideoModel

        self.device, self.dtype = device, torch.float32 if device == "cpu" else torch.bfloat16
        self.model = (
            Sam2VideoModel.from_pretrained(SAM.fetch_directory()).to(device, self.dtype).eval()
        )

    @torch.inference_mode()
    def track_objects(
        self, images: Sequence[np.ndarray], prompts: Sequence[Prompt]
    ) -> list[dict[int, Mask]]:
        """Return each RGB image's masks by id, from masks or boxes in the first image."""
        session, frames = self._start_session(images, prompts), []
        for index, image in enumerate(images):
            logits = self.model(session, frame_idx=index).pred_masks.float()
            logits = F.interpolate(logits, image.shape[:2], mode="bilinear")[:, 0]
            best, owners = logits.max(0)
            owners = torch.where(best > 0, owners, -1).to(torch.int8).cpu().numpy()
            pixels = {prompt.id: owners == row for row, prompt in enumerate(prompts)}
            frames.append({id: Mask.from_array(x) for id, x in pixels.items() if x.any()})
        return frames

    @torch.inference_mode()
    def time_frame(self, image: np.ndarray, prompts: Sequence[Prompt], frame_count: int) -> float:
        """Return the median seconds of the bare network over `frame_count` frames.

        Filling the memory would take minutes on a CPU, so the first frame's is repeated.
        """
        session = self._start_session([image] * (FULL_MEMORY_FRAME + frame_count), prompts)
        self.model(session, frame_idx=0)
        for outputs in session.output_dict_per_obj.values():
            first = outputs["cond_frame_outputs"][0]
            outputs["non_cond_frame_outputs"] = dict.fromkeys(range(1, FULL_MEMORY_FRAME), first)
        seconds = []
        for index in range(FULL_MEMORY_FRAME, FULL_MEMORY_FRAME + frame_count):
            start = time.perf_counter()
            self.model(session, frame_idx=index).pred_masks.sum().item()
            seconds.append(time.perf_counter() - start)
        return float(np.median(seconds))

    def _start_session(self, images: Sequence[np.ndarray], prompts: Sequence[Prompt]):
        from transformers import Sam2VideoInferenceSession

        device, (height, width) = self.device, images[0].shape[:2]
        mean, std = (torch.tensor(x, device=device) for x in (PIXEL_MEAN, PIXEL_STD))
        resized = (torch.from_numpy(cv2.resize(x, (RESOLUTION, RESOLUTION))) for x in images)
        video = torch.stack([((x.to(device) - mean) / std).to(self.dtype) for x in resized])
        session = Sam2VideoInferenceSession(
            video.permute(0, 3, 1, 2).contiguous(), height, width, *[device] * 3, dtype=self.dtype
        )
        for prompt in prompts:
            row = session.obj_id_to_idx(prompt.id)
            if prompt.mask:
                pixels = torch.from_numpy(prompt.mask.to_array()).float()[None, None]
                pixels = F.interpolate(pixels, RESOLUTION, mode="bilinear", antialias=True)
                session.add_mask_inputs(row, 0, (pixels >= 0.5).float().to(device))
            else:
                scale = RESOLUTION / torch.tensor([width, height])
                corners = torch.tensor(prompt.box).view(1, 1, 2, 2) * scale
                labels = torch.tensor([[[2, 3]]])
                session.add_point_inputs(row, 0, {"point_coords": corners, "point_labels": labels})
        session.obj_with_new_inputs = [prompt.id for prompt in prompts]
        return session
