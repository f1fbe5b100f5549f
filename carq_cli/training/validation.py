"""Scoring a network on the validation dataset during training."""

from collections.abc import Callable

import torch

from carq_cli.errors import CarqError
from carq_cli.evaluation import Report, build_settings, evaluate
from carq_cli.evaluation.inference import check_frames_exist
from carq_cli.model.network import Network
from carq_cli.stream.annotator import Annotator
from carq_cli.training.data.splits import DataSplits


def build_scorer(splits: DataSplits, device: torch.device) -> Callable[[Network], Report] | None:
    """Return a function that scores a network on `device` as `carq eval` does.

    Returns None if `splits` has no validation dataset. An invalid dataset raises now, before
    training starts.
    """
    if (dataset := splits.validation_dataset) is None:
        return None
    if not dataset.is_labelled:
        raise CarqError(f"{dataset.name}: its validation labels are withheld")
    check_frames_exist(dataset)

    def score_network(network: Network) -> Report:
        settings = build_settings(dataset, network.config.categories)
        return evaluate(dataset, Annotator(settings, str(device), network))

    return score_network
