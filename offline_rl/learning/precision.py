"""Arithmetic in fewer bits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class BFloat16Products(torch.overrides.TorchFunctionMode):
    """Runs the wide matrix products and convolutions in bfloat16. Weights, output layers and losses stay float32."""

    has_acted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.baddbmm:
            is_wide = args[2].shape[-1] >= 32
        else:
            is_wide = func is functional.conv2d or (func is functional.linear and args[1].shape[0] >= 32)
        if is_wide:
            self.has_acted = True
            return func(*[x.bfloat16() if isinstance(x, Tensor) else x for x in args], **kwargs or {}).float()
        return func(*args, **kwargs or {})
