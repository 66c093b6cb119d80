"""A frozen vision transformer that takes prompts.

B: images; N: an image's tokens; P: prompt tokens; D: the transformer's width.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cba_lightning.common.errors import UserError
from cba_lightning.device import gpu
from cba_lightning.models.backbones import Frozen
from cba_lightning.models.timm_backbone import TimmBackbone


class PromptableViT(nn.Module):
    """Runs timm's `VisionTransformer` with further tokens. It stays frozen and in eval mode.

    Each call counts as a pass in the run's cost. Blocks are numbered from 0.

    Args:
        backbone: What `Method.build_backbone` was given, or a `VisionTransformer` itself. Its
            weights must be frozen, and its feature must be the class token.

    Attributes:
        width: The size D of a token.
        depth: The number of blocks.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        network = backbone.network if isinstance(backbone, Frozen) else backbone
        if reason := _against_prompts(_timm_model(network)):
            raise UserError(
                f"Prompts need a plain ViT of timm, and this backbone {reason}. Use one such as "
                "backbone=vit_b16_in21k or backbone=vit_tiny."
            )
        if getattr(network, "last_blocks", None):
            raise UserError("A prompt method reads its own tokens. Remove backbone.last_blocks.")
        if any(weight.requires_grad for weight in network.parameters()):
            raise UserError(
                "Prompts are learned on a frozen ViT. Give backbone.frozen=true, or in Python call "
                "requires_grad_(False) on it."
            )
        self.frozen = backbone if isinstance(backbone, Frozen) else Frozen(backbone)
        self.width: int = self._vit.embed_dim
        self.depth = len(self._vit.blocks)

    @property
    def _vit(self) -> Any:
        return _timm_model(self.frozen.network)

    @property
    def class_position(self) -> Tensor:
        """The class token's position embedding (D,). It is zero if that token has none."""
        vit = self._vit
        if vit.pos_embed is None or vit.no_embed_class:
            return vit.cls_token.new_zeros(self.width)
        return vit.pos_embed[0, 0]

    def new_tokens(self, *shape: int) -> nn.Parameter:
        """A new parameter `(*shape, D)`, uniform in [-1, 1]."""
        return nn.Parameter(self._vit.cls_token.new_empty(*shape, self.width).uniform_(-1, 1))

    def forward(
        self,
        images: Tensor,
        inserted: Tensor | None = None,
        appended: Mapping[int, Tensor] | None = None,
        prefixes: Mapping[int, Tensor] | None = None,
        depth: int | None = None,
    ) -> Tensor:
        """Return the tokens (B, N, D) before the final norm. The class token comes first.

        A prompt that is the same for all images may leave out its axis B.

        Args:
            images: Normalised images (B, 3, H, W).
            inserted: Tokens (B, P, D) that follow the class token, through all blocks and into the
                result.
            appended: By block, tokens (B, P, D) that are added to its input and dropped from its
                output.
            prefixes: By block, rows (B, 2, P, D) that join its attention's keys and values after
                their projection. The keys come first.
            depth: How many blocks to run. The default is all.
        """
        appended, prefixes, blocks = appended or {}, prefixes or {}, list(self._vit.blocks)[:depth]
        if beyond := {*appended, *prefixes}.difference(range(len(blocks))):
            raise UserError(
                f"The method prompts block {max(beyond)}, and the ViT runs only blocks 0 to "
                f"{len(blocks) - 1}. Prompt fewer blocks, or use a deeper backbone."
            )
        tokens = self._embed(images)
        if inserted is not None:
            inserted = inserted.expand(len(tokens), -1, -1)
            tokens = torch.cat([tokens[:, :1], inserted, tokens[:, 1:]], dim=1)
        length = tokens.shape[1]
        for index, block in enumerate(blocks):
            if index in appended:
                tokens = torch.cat([tokens, appended[index].expand(len(tokens), -1, -1)], dim=1)
            with gpu.attention_for(tokens, gradient_flows=torch.is_grad_enabled()):
                if index in prefixes:
                    tokens = _block_with_prefix(block, tokens, prefixes[index])
                else:
                    tokens = block(tokens)
            tokens = tokens[:, :length]
        return tokens

    def norm(self, tokens: Tensor) -> Tensor:
        """Apply the transformer's final norm to tokens (..., D)."""
        return self._vit.fc_norm(self._vit.norm(tokens))  # At most one of them does anything.

    @torch.no_grad()
    def query(self, images: Tensor) -> Tensor:
        """The normed class token (B, D) of a pass without prompts, and without gradient."""
        return self.norm(self(images)[:, 0])

    def _embed(self, images: Tensor) -> Tensor:
        network, vit = self.frozen.network, self._vit
        if isinstance(network, TimmBackbone):
            images = network.resized(images)
        return vit.norm_pre(vit._pos_embed(vit.patch_embed(images)))


def _timm_model(network: nn.Module) -> nn.Module:
    return network.network if isinstance(network, TimmBackbone) else network


def _against_prompts(model: Any) -> str | None:
    """How the model differs from what `PromptableViT.forward` computes, or None if it does not."""
    # Importing timm takes a second, and most runs do not need it.
    from timm.models.vision_transformer import Attention, Block, VisionTransformer

    if type(model) is not VisionTransformer:
        return f"is a {type(model).__name__}"
    if model.global_pool != "token":
        return f"has global_pool={model.global_pool!r}, so its feature is not the class token"
    for block in model.blocks:
        if type(block) is not Block:
            return f"has blocks of the class {type(block).__name__}"
        if type(block.attn) is not Attention or getattr(block.attn, "gate", None) is not None:
            return "has another kind of attention"
    return None


def _block_with_prefix(block: Any, tokens: Tensor, prefix: Tensor) -> Tensor:
    """Compute timm's `Block` in eval mode, with more keys and values (B, 2, P, D)."""
    attention = block.attn

    def in_heads(rows: Tensor) -> Tensor:  # (B, N, D) -> (B, heads, N, D / heads)
        return rows.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)

    queries, keys, values = attention.qkv(block.norm1(tokens)).chunk(3, dim=2)
    more_keys, more_values = prefix.to(keys.dtype).expand(len(tokens), -1, -1, -1).unbind(1)
    attended = F.scaled_dot_product_attention(
        attention.q_norm(in_heads(queries)),
        attention.k_norm(in_heads(torch.cat([more_keys, keys], dim=1))),
        in_heads(torch.cat([more_values, values], dim=1)),
    )
    attended = attention.proj(attention.norm(attended.transpose(1, 2).flatten(2)))
    tokens = tokens + block.ls1(attended)
    return tokens + block.ls2(block.mlp(block.norm2(tokens)))
