"""The reference's ops, with its matrix products replaced."""

import torch

from ..matrices import Matrix
from ..reference import ReferenceRunner
from .product import product


class TritonRunner(ReferenceRunner):
    def product(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        # The interpreter's bfloat16 is silently wrong. float16 would overflow in some models.
        return product(x, matrix, torch.bfloat16 if x.is_cuda else torch.float32)
