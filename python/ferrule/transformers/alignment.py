"""The ops need tensors at an address that is a multiple of their element's size."""

from torch import nn


def align_parameters(model: nn.Module) -> None:
    """Transformers maps a checkpoint's file, and old files, such as GPT-2's, have no padding after their header."""
    for each in model.parameters():
        if type(each) is nn.Parameter and not each.is_sparse and each.data_ptr() % each.element_size():
            each.data = each.data.clone()
