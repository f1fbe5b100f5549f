"""carq's SAM 2.1 against the one in transformers, at 1024×1024 and with a full memory."""

import pytest
import torch
from footage import generate_moving_frames
from torch.nn import functional as F
from torch.testing import assert_close

from carq_cli.checkpoints.hub import SAM
from carq_cli.checkpoints.sam2 import load_sam2
from carq_cli.errors import CarqError
from carq_cli.model.preprocessing import PIXEL_MEAN, PIXEL_STD, to_input_tensor
from carq_cli.model.sam2.decoder import BOTTOM_RIGHT_LABEL, PADDING_LABEL, TOP_LEFT_LABEL
from carq_cli.model.sam2.network import MemoryBatch

CPU = torch.device("cpu")
TOLERANCE = {"atol": 5e-3, "rtol": 1e-3}
CAR_CORNERS = [[64.0, 640.0], [320.0, 896.0]]
NO_POINTS = torch.tensor([[[0.0, 0.0, PADDING_LABEL]] * 2])
BOX_POINTS = torch.tensor(
    [
        [
            [64.5 / 1024, 640.5 / 1024, TOP_LEFT_LABEL],
            [320.5 / 1024, 896.5 / 1024, BOTTOM_RIGHT_LABEL],
            [0, 0, PADDING_LABEL],
        ]
    ]
)


def create_images(side):
    return to_input_tensor(next(generate_moving_frames()), (side, side)).permute(1, 2, 0)[None]


def select_best_logits(output):
    return output.logits[0, 1 + output.predicted_ious[0, 1:].argmax()]


def propagate_box(sam, images):
    """Draw the car's box, encode it as a memory, and decode the same images from that memory."""
    count, device = len(images), sam.device
    pyramid = sam.encode_images(images.to(device))
    box_points, no_points = (x.expand(count, -1, -1).to(device) for x in (BOX_POINTS, NO_POINTS))
    drawn = sam.decode_masks(pyramid, sam.embed_without_memory(pyramid.stride16), box_points)
    masks = F.interpolate(drawn.logits[:, :1], images.shape[1])[:, 0].sigmoid()
    features, pointers = sam.encode_memory(pyramid.stride16, masks, drawn.mask_tokens[:, 0])
    offsets, ages = torch.zeros(count, 1, 2, device=device), torch.zeros(count, 1, device=device)
    memory = MemoryBatch(features[:, None], offsets, ages, pointers[:, None], ages + 1)
    return sam.decode_masks(pyramid, sam.attend_to_memory(pyramid.stride16, memory), no_points)


@torch.inference_mode()
def test_a_step_at_full_size_and_memory_equals_transformers():
    from transformers import Sam2VideoInferenceSession, Sam2VideoModel

    sam, reference = (
        load_sam2(CPU, "fp32"),
        Sam2VideoModel.from_pretrained(SAM.fetch_directory()).eval(),
    )
    images = create_images(1024)
    normalized = ((images - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)).permute(0, 3, 1, 2)
    session = Sam2VideoInferenceSession(
        normalized.expand(17, -1, -1, -1), 1024, 1024, dtype=torch.float32
    )
    box = {"point_coords": torch.tensor([[CAR_CORNERS]]), "point_labels": torch.tensor([[[2, 3]]])}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, box)
    session.obj_with_new_inputs = [1]

    # The prompted frame: its mask, its memory and its pointer.
    expected = reference(session, frame_idx=0).pred_masks[0, 0]
    pyramid = sam.encode_images(images)
    drawn = sam.decode_masks(pyramid, sam.embed_without_memory(pyramid.stride16), BOX_POINTS)
    assert 2500 < (expected > 0).sum() < 5000
    # The unambiguous candidate is unstable here, so the library falls back to the best other one.
    assert_close(select_best_logits(drawn), expected, **TOLERANCE)
    outputs = session.output_dict_per_obj[0]
    first = outputs["cond_frame_outputs"][0]
    mask = (F.interpolate(expected[None, None], 1024, mode="bilinear") > 0).float()
    [features], [pointer] = sam.encode_memory(pyramid.stride16, mask[0], drawn.mask_tokens[:, 0])
    stored = first["maskmem_features"].float().view(64, 64, 64)
    assert_close(features, stored, atol=5e-3, rtol=2**-7)  # The library stores it in bfloat16.
    assert_close(pointer, first["object_pointer"].flatten(), **TOLERANCE)

    # A mask as the prompt.
    vision_features = session.cache.get_vision_features(0)
    actual = sam.decode_masks(pyramid, sam.embed_masks(pyramid.stride16, mask[0]), NO_POINTS)
    decoded = reference._single_frame_forward(
        input_masks=reference.mask_downsample(mask),
        image_embeddings=[x.permute(0, 3, 1, 2) for x in pyramid],
    )
    assert_close(actual.predicted_ious[0, 1:], decoded.iou_scores.flatten(), **TOLERANCE)
    assert_close(actual.object_logits, decoded.object_score_logits.flatten(), **TOLERANCE)

    # Frame 16, after fifteen synthetic frames that all differ: seven memories and sixteen pointers.
    torch.manual_seed(0)
    memories, pointers = [stored], [pointer]
    for age in range(1, 16):
        pointers.append(pointer + 0.1 * torch.randn(256))
        memories.append(stored.roll((age, -age), (0, 1)))
        outputs["non_cond_frame_outputs"][16 - age] = first | {
            "maskmem_features": memories[-1].view(-1, 1, 64),
            "object_pointer": pointers[-1].view(first["object_pointer"].shape),
        }
    session.cache.cache_vision_features(16, vision_features)
    expected = reference(session, frame_idx=16)
    memory = MemoryBatch(
        torch.stack(memories[:7])[None],
        torch.zeros(1, 7, 2),
        torch.arange(7)[None],
        torch.stack(pointers)[None],
        torch.tensor([[16, *range(1, 16)]]),
    )
    actual = sam.decode_masks(pyramid, sam.attend_to_memory(pyramid.stride16, memory), NO_POINTS)
    assert_close(select_best_logits(actual), expected.pred_masks[0, 0], **TOLERANCE)
    assert_close(actual.object_logits, expected.object_score_logits.flatten(), **TOLERANCE)
    assert actual.object_logits > 0


@torch.inference_mode()
def test_a_batch_equals_its_images_one_by_one():
    sam, images = load_sam2(CPU, "fp32"), create_images(96)
    images = torch.cat([images, images.flip(2)])
    expected = torch.cat([propagate_box(sam, image[None]).logits for image in images])
    assert_close(propagate_box(sam, images).logits, expected, **TOLERANCE)


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["as on this CPU", "as on a GPU"])
@torch.inference_mode()
def test_sixteen_bits_give_the_reference_mask(dtype):
    def compute_mask(sam):
        return select_best_logits(propagate_box(sam, create_images(256))) > 0

    sam = load_sam2(CPU, "fp32")
    expected = compute_mask(sam)
    actual = compute_mask(load_sam2(CPU, "fp32").to(dtype) if dtype else load_sam2(CPU))
    assert (expected & actual).sum() > 0.95 * (expected | actual).sum() > 200


@torch.inference_mode()
def test_every_stage_runs_without_reading_values_or_host_tensors():
    """The meta device has no values, and like an accelerator it refuses to mix with the CPU."""
    output = propagate_box(load_sam2(torch.device("meta")), create_images(64))
    assert output.logits.shape == (1, 4, 16, 16)


def test_directory_with_another_model_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("")
    monkeypatch.setenv("CARQ_SAM", str(tmp_path))
    with pytest.raises(CarqError, match=f"{tmp_path}: not a SAM"):
        load_sam2(CPU)
