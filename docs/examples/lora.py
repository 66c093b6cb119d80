"""Low-rank adaptation (Hu et al., 2022) of a frozen ViT: adding weights to the backbone."""

from torch import nn

from cba_lightning import UserError
from cba_lightning.methods.er import ER


class WithLowRank(nn.Module):
    """A frozen linear layer, plus a learned update of low rank that starts at zero."""

    def __init__(self, layer, rank):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens):
        return self.layer(tokens) + self.up(self.down(tokens))


class LoRA(ER):
    def __init__(self, rank=4):
        super().__init__()
        self.rank = rank

    def build_backbone(self, backbone):
        attentions = [module for module in backbone.modules() if hasattr(module, "qkv")]
        if not attentions:
            raise UserError("LoRA needs a transformer, such as backbone=vit_tiny.")
        for attention in attentions:
            attention.qkv = WithLowRank(attention.qkv, self.rank)
        return backbone
