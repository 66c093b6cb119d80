"""Learning to Prompt (Wang et al., CVPR 2022), in the form of Si-Blurry's code.

That code omits the loss term that trains the keys. The paper also penalises prompts that are chosen
often, which neither Si-Blurry's code, FlyGCL's nor ours does.

B: images in a batch; D: the ViT's width.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from cba_lightning.common.errors import UserError
from cba_lightning.common.settings import setting
from cba_lightning.contract.base import Outputs, Terms, cross_entropies
from cba_lightning.contract.prompting import CosineDistance, PromptMethod, take
from cba_lightning.contract.traits import Traits
from cba_lightning.models.promptable import PromptableViT


class PromptPool(nn.Module):
    """Gives each image the `chosen` prompts whose keys are nearest to its query."""

    stage_names = ("distance",)

    def __init__(self, vit: PromptableViT, prompts: int, length: int, chosen: int) -> None:
        super().__init__()
        self.vit, self.chosen, self.distance = vit, chosen, CosineDistance()
        self.keys = vit.new_tokens(prompts)
        self.prompts = vit.new_tokens(prompts, length)

    def forward(self, images: Tensor) -> Tensor:
        distances = self.distance(self.vit.query(images), self.keys)
        nearest = distances.topk(self.chosen, largest=False).indices
        inserted = take(self.prompts, nearest).flatten(1, 2)  # (B, chosen * length, D)
        tokens = self.vit(images, inserted=inserted + self.vit.class_position)
        return self.vit.norm(tokens[:, 1 : 1 + inserted.shape[1]]).mean(dim=1)


@dataclass(eq=False)
class L2P(PromptMethod):
    traits = Traits(maskable=True, needs_replay=False)

    prompts: int = setting(10, "prompts in the pool, each with a key", least=1)
    length: int = setting(5, "tokens in a prompt", least=1)
    chosen: int = setting(5, "prompts that an image takes", least=1)
    # Si-Blurry's code loses this term, so the results published with it are of fixed keys.
    key_weight: float = setting(0.0, "weight of the chosen keys' distance; 0 fixes them", least=0)

    def build_backbone(self, backbone: nn.Module) -> nn.Module:
        if self.chosen > self.prompts:
            raise UserError(
                f"method.chosen={self.chosen} must be at most method.prompts={self.prompts}."
            )
        return PromptPool(PromptableViT(backbone), self.prompts, self.length, self.chosen)

    def loss(self, outputs: Outputs) -> Terms:
        (distances,) = outputs["joined"].stages
        chosen = distances.topk(self.chosen, largest=False).values
        return cross_entropies(outputs) | {"keys": self.key_weight * chosen.mean()}
