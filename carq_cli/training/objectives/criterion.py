"""The paper's objective: query propagation across clips, joint matching and the class loss.

Shapes: L blocks, B samples, S clips of T frames, N queries, K objects, C channels.
"""

from collections import defaultdict
from operator import itemgetter
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from carq_cli.model.anchored.network import AnchoredNetwork
from carq_cli.model.clip_network import ClipNetwork
from carq_cli.model.features import Features
from carq_cli.training.data.sampling import Sample
from carq_cli.training.objectives import mask_losses, matching
from carq_cli.training.objectives.anchor_losses import compute_anchor_loss
from carq_cli.training.objectives.base import Objective
from carq_cli.training.objectives.mask_losses import ClipTargets, MatchedPairs
from carq_cli.training.recipe import LossConfig

# Frames are encoded in chunks of up to this many pixels, which bounds peak memory.
MAX_CHUNK_PIXELS = 2**19


class ClipObjective(Objective):
    """The class and mask losses of a network over consecutive clips.

    Every loss is a mean over samples, so splitting a batch does not change the gradient.
    """

    network: ClipNetwork

    def __init__(self, network: ClipNetwork, loss_config: LossConfig) -> None:
        super().__init__()
        self.network, self.loss_config = network, loss_config

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`. A frozen backbone keeps its batch norm statistics."""
        super().train(mode)
        if not any(x.requires_grad for x in self.network.trunk.parameters()):
            self.network.trunk.eval()
        return self

    def forward(self, batch: list[Sample]) -> dict[str, Tensor]:
        """Return the mean "class", "bce" and "dice" losses of `batch`, and any "anchor" loss."""
        # Padding would shift the position encodings, so samples are grouped by size.
        groups = defaultdict(list)
        for sample in batch:
            groups[sample.id_maps.shape].append(sample)
        totals: dict[str, Tensor] = {}
        for group in groups.values():
            for name, loss in self._compute_same_size_losses(group).items():
                totals[name] = totals.get(name, 0) + loss * len(group) / len(batch)
        return totals

    def decode_clips(self, features: Features) -> tuple[Tensor, Tensor]:
        """Decode `features` [B, S·T, ...] clip by clip, propagating the queries.

        Returns the normalized queries [L, B, S, N, C], and a mask [L, S] of the blocks that were
        executed for each clip.
        """
        network, clip_length = self.network, self.network.clip_length
        outputs: list[list[Tensor]] = []
        previous = None
        for end in range(clip_length, features.levels[0].shape[1] + 1, clip_length):
            window = slice(max(0, end - network.config.context), end)
            context = features.map_tensors(itemgetter((slice(None), window)))
            outputs.append(network.decode_queries(context, previous))
            previous = outputs[-1][-1]
        if network.supervises_initial_queries:
            outputs[0].insert(0, network.decoder.learnt_queries.expand_as(outputs[0][0]))
        skipped = [len(outputs[0]) - len(blocks) for blocks in outputs]
        stacks = [torch.stack(x[:1] * n + x) for n, x in zip(skipped, outputs, strict=True)]
        executed = torch.arange(len(outputs[0]))[:, None] >= torch.tensor(skipped)
        queries = network.decoder.normalize_queries(torch.stack(stacks, 2))
        return queries, executed.to(queries.device)

    def _encode_batch(self, batch: list[Sample]) -> Features:
        """Return the features [B, S·T, ...] of `batch`, encoding its images if necessary."""
        device = self.network.mean.device
        if encoded := [x.images for x in batch if isinstance(x.images, Features)]:
            frozen = Features.concatenate_all(encoded, 0)
            return self.network.complete_features(
                frozen.map_tensors(lambda x: x.to(device).float())
            )
        images = torch.cat([x.images for x in batch if isinstance(x.images, Tensor)]).to(device)
        encode = self.network.encode_images
        chunks = images.split(MAX_CHUNK_PIXELS // images[0, 0].numel() or 1)
        parts = [
            checkpoint(encode, x, use_reentrant=False) if self.recompute_activations else encode(x)
            for x in chunks
        ]
        return Features.concatenate_all(parts, 0).map_tensors(
            lambda x: x[:, 0].unflatten(0, (len(batch), -1))
        )

    def _collate_targets(self, batch: list[Sample]) -> ClipTargets:
        """Return the id maps by clip, padded labels and per-frame object presence of `batch`."""
        device, clip_length = self.network.mean.device, self.network.clip_length
        labels = pad_sequence([sample.labels for sample in batch], batch_first=True).to(device)
        labels = F.pad(labels, (0, int(not labels.numel())))  # K must be at least 1.
        id_maps = torch.stack([sample.id_maps for sample in batch]).to(device)
        id_maps = id_maps.unflatten(1, (-1, clip_length))
        present = id_maps.new_zeros(*id_maps.shape[:3], labels.shape[1] + 1, dtype=torch.bool)
        return ClipTargets(
            id_maps,
            labels,
            present.scatter_(3, id_maps.flatten(3).clamp(min=0).long(), True)[..., 1:],
        )

    def _compute_same_size_losses(self, batch: list[Sample]) -> dict[str, Tensor]:
        """Return the mean losses of `batch`, whose samples all have the same size."""
        config = self.loss_config
        features = self._encode_batch(batch)
        clip_targets = self._collate_targets(batch)
        queries, executed = self.decode_clips(features)
        log_probabilities = self.network.predict_class_logits(queries).float().log_softmax(-1)
        labels, present = clip_targets.labels, clip_targets.present.any(2)
        executed, no_object_class = executed[:, None, :, None], len(self.network.classes)
        supervised = matching.select_supervised_clips(present, config.absent) & executed
        with torch.no_grad():
            costs, ignored = mask_losses.compute_mask_costs(
                self.network, config, features, queries, clip_targets
            )
            label_scores = log_probabilities.take_along_dim(labels[None, :, None, None], -1)
            matched = matching.match_queries(costs - config.classes * label_scores, supervised)
        targets = matching.build_class_targets(
            matched, labels, supervised, ignored, no_object_class, config.absent
        )
        weights = torch.where(targets == no_object_class, config.no_object, 1) * (
            executed & (targets >= 0)
        )
        nll = F.nll_loss(log_probabilities.flatten(0, -2), targets.flatten(), reduction="none")
        nll = (nll.view_as(weights) * weights).sum((0, 2, 3))
        class_loss = config.classes * (nll / weights.sum((0, 2, 3)).clamp(min=1e-6)).mean()

        has_mask_loss = present & executed if config.absent == "ignore" else executed
        has_mask_loss = has_mask_loss & (matched != matching.UNMATCHED)[:, :, None]
        block, sample, clip, object_index = has_mask_loss.nonzero(as_tuple=True)
        weight = 1 / (len(batch) * has_mask_loss.sum((0, 2, 3))[sample])
        pairs = MatchedPairs(
            block, sample, clip, object_index, matched[block, sample, object_index], weight
        )
        losses = {"class": class_loss} | mask_losses.compute_mask_losses(
            self.network, config, features, queries, clip_targets, pairs
        )
        if isinstance(self.network, AnchoredNetwork):
            id_maps, object_count = clip_targets.id_maps.flatten(1, 2), labels.shape[1]
            anchor_loss = compute_anchor_loss(features.pixels[0], id_maps, object_count)
            losses["anchor"] = config.anchors * anchor_loss
        return losses
