"""An adaptor of one's own, which reads only the old and the new classes' total probability.

That is the idea in the abstract of Dual-CBA (arXiv 2408.13991). This is our reading of it, and not
its authors' method.
"""

import torch
from torch import Tensor, nn

from cba_lightning import Adaptor


class TwoTotals(Adaptor):
    """It knows no single class, so what it has learned still applies when the next task comes."""

    def __init__(self, width: int, lr: float, virtual_lr: float) -> None:
        super().__init__(lr, virtual_lr)
        self.network = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))
        # No offset until the first outer step.
        nn.init.zeros_(self.network[-1].weight)
        nn.init.zeros_(self.network[-1].bias)

    def offset(self, logits: Tensor) -> Tensor:
        member = logits.new_zeros(2, logits.shape[1])
        member[0, self.task.old] = member[1, self.task.new] = 1
        totals = torch.softmax(logits, dim=1) @ member.T
        return self.network(totals) @ member
