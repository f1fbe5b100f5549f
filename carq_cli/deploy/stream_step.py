"""One frame of inference as an exportable module, whose state is a dictionary of tensors."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from carq_cli.checkpoints.load import load_propagator
from carq_cli.media.frame_range import DEFAULT_FRAME_RATE
from carq_cli.model.appearance import compute_appearance
from carq_cli.model.caroq.propagator import Propagator
from carq_cli.model.caroq.tokens import Queries, Tokens
from carq_cli.model.features import DecoderState, Features, WindowedMasks
from carq_cli.model.network import Network
from carq_cli.ops.boxes import find_duplicate_boxes
from carq_cli.tracking import static_tracker
from carq_cli.tracking.config import TrackerConfig
from carq_cli.tracking.static_tracker import StaticTrackerState

# The graph compares boxes, not masks, so it suppresses more duplicates than `carq segment`.
BOX_NMS_IOU = 0.7


def flatten_decoder_state(state: DecoderState) -> dict[str, Tensor]:
    """Return the tensors of `state` by ONNX input name. Empty ones (T = 1) are omitted."""
    tensors = {"queries": state.queries, "carried": state.carried, "filled": state.filled}
    tensors |= {f"level_{i}": x for i, x in enumerate(state.bank.levels)}
    tensors |= {f"guide_{i}": x for i, x in enumerate(state.bank.guides)}
    return {name: x for name, x in tensors.items() if x.numel()}


def flatten_tracker_state(state: StaticTrackerState) -> dict[str, Tensor]:
    """Return the tensors of `state` by ONNX input name."""
    tensors = {f"track_{name}": x for name, x in state.queries._asdict().items()}
    for t, frame in enumerate(state.bank):
        tensors |= {f"bank_{t}_{name}": x for name, x in frame._asdict().items()}
    return tensors | {"track_ids": state.ids, "track_count": state.assigned_id_count}


class StreamStep(nn.Module):
    """Runs `network`, and the tracker if its ids come from a propagator, on one frame."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.propagator = load_propagator(network) if network.config.identity == "tracks" else None

    def forward(self, image: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the outputs for `image` [1, 3, H, W], and the next state as `next_<name>`.

        A tensor that is missing from `state` takes its initial value.
        """
        network = self.network
        frame = network.encode_images(image)
        initial = network.create_initial_state(frame)
        bank = Features(
            tuple(state.get(f"level_{i}", x) for i, x in enumerate(initial.bank.levels)),
            tuple(state.get(f"guide_{i}", x) for i, x in enumerate(initial.bank.guides)),
        )
        filled = state.get("filled", initial.filled)
        queries, decoder_state = network.decode_frame(
            frame,
            DecoderState(
                state.get("queries", initial.queries),
                state.get("carried", initial.carried),
                bank,
                filled,
            ),
        )
        boxes = network.predict_boxes(frame, queries)[0]
        masks = network.predict_masks(frame, queries[0], boxes)
        outputs = {
            "scores": network.predict_probabilities(frame, queries)[0],
            "boxes": boxes,
            "masks": masks.logits,
            "windows": masks.windows,
        }
        if (stuff := network.predict_stuff(frame)) is not None:
            outputs["stuff"] = stuff
        next_state = flatten_decoder_state(decoder_state)
        if self.propagator is not None:
            tokens = _build_tokens(network, frame, queries[0], outputs["scores"], boxes, masks)
            outputs["ids"], tracker_state = _update_tracks(self.propagator, tokens, state)
            next_state |= tracker_state
        elif network.config.family == "dinov2":  # Its queries restart, so an index is not an id.
            is_object = outputs["scores"].sum(1) >= network.default_threshold
            outputs["ids"] = (network.compute_query_ids(queries)[0] + 1) * is_object
        return outputs | {f"next_{name}": x for name, x in next_state.items()}


def _build_tokens(
    network: Network,
    frame: Features,
    queries: Tensor,
    probabilities: Tensor,
    boxes: Tensor,
    masks: WindowedMasks,
) -> Tokens:
    """Return one token per query. Low scores, empty masks and duplicates are marked invalid."""
    score = (probabilities * torch.tensor([c.isthing for c in network.classes])).sum(1)
    score = score * (masks.logits.amax((1, 2)) > 0)
    maps = [x[0, 0] for x in frame.pixels[network.appearance_maps]]
    tokens = Tokens(
        boxes=boxes,
        velocity=torch.zeros_like(boxes[:, :2]),
        score=score,
        appearance=compute_appearance(maps, boxes, masks),
        embedding=F.normalize(queries),
        classes=probabilities,
        age=torch.zeros_like(score),
        valid=(score >= TrackerConfig.min_continue_score)
        & ~find_duplicate_boxes(boxes, score, BOX_NMS_IOU),
    )
    return Tokens(*(x[None] for x in tokens))


def _update_tracks(
    propagator: Propagator, tokens: Tokens, state: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Run one tracker step on `tokens`, and return their track ids and the next state.

    `camera` and `elapsed` are copied from `state` to the next state, so a caller may ignore them.
    """
    config, motion = TrackerConfig(), {"camera": torch.zeros(3), "elapsed": torch.zeros(1)}
    state = (
        flatten_tracker_state(static_tracker.create_initial_state(propagator, tokens, config))
        | motion
        | state
    )
    previous = StaticTrackerState(
        Queries(*(state[f"track_{name}"] for name in Queries._fields)),
        state["track_ids"],
        state["track_count"],
        tuple(
            Tokens(*(state[f"bank_{t}_{name}"] for name in Tokens._fields))
            for t in range(propagator.config.context - 1)
        ),
    )
    camera = state["camera"][None] + torch.tensor([1, 0, 0])
    elapsed = torch.where(state["elapsed"] > 0, state["elapsed"], 1 / DEFAULT_FRAME_RATE)
    ids, updated = static_tracker.update_tracks(
        propagator, previous, tokens, camera, elapsed, config
    )
    return ids[0].long(), flatten_tracker_state(updated) | {
        name: state[name].clone() for name in motion
    }
