"""ImageNet-pretrained backbones, which initialize the Mask2Former family for training."""

from safetensors.torch import load_file
from torch import Tensor

from carq_cli.checkpoints.hub import PretrainedModel, describe_download_error
from carq_cli.checkpoints.key_mapping import rename_tensors
from carq_cli.checkpoints.mask2former import RESNET_RENAME_RULES, load_swin_tensors
from carq_cli.errors import CarqError
from carq_cli.model.mask2former.backbones import Swin

RESNET = PretrainedModel(
    "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", "CARQ_RESNET"
)
SWIN_REPOSITORY = "microsoft/swin-large-patch4-window12-384-in22k"


def load_imagenet_resnet() -> dict[str, Tensor]:
    """Return the tensors of ImageNet's ResNet-50, under carq's `trunk.` names."""
    stored = load_file(RESNET.fetch_directory() / "model.safetensors")
    tensors = rename_tensors(stored, [(r"^resnet\.", "backbone."), *RESNET_RENAME_RULES])
    return {name: x for name, x in tensors.items() if name.startswith("trunk.")}


def load_imagenet_swin(swin: Swin, name: str = SWIN_REPOSITORY) -> dict[str, Tensor]:
    """Return the tensors for `swin` from the image classifier `name`.

    A classifier has no norms on its stages' outputs, so those are newly initialized.
    """
    try:
        return load_swin_tensors(swin, name, optional_key="hidden_states_norms")
    except (OSError, LookupError) as error:
        raise CarqError(
            f"cannot load {name} ({describe_download_error(error)}). To work offline, give "
            "--model a Mask2Former checkpoint's directory"
        ) from error
