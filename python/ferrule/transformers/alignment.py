"""The ops need tensors at an address that is a multiple of their element's size."""

from torch import Tensor, nn


def aligned(values: Tensor) -> Tensor:
    """Transformers maps a checkpoint's file, and old files, such as GPT-2's, have no padding after their header."""
    return values.clone() if values.data_ptr() % values.element_size() else values


def align_parameters(model: nn.Module) -> None:
    for each in model.parameters():
        if type(each) is nn.Parameter and not each.is_sparse and (values := aligned(each)) is not each:
            each.data = values.detach()
