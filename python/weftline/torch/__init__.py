"""The `torch.distributed` backend `weftline`, for CPU and CUDA tensors.

PyTorch finds an installed backend by itself. Importing this module registers it where PyTorch's autoloading is off.
"""

from _weftline_torch import register
from weftline.torch._group import ProcessGroupWeftline

__all__ = ["ProcessGroupWeftline"]

register()
