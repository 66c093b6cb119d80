"""Any model of timm, without its classifier."""

from typing import Any

from torch import Tensor, nn

from cba_lightning.errors import UserError, suggest


class TimmBackbone(nn.Module):
    def __init__(self, model: str, pretrained: bool, image_size: int, **options: Any) -> None:
        super().__init__()
        try:
            import timm
        except ImportError:
            raise UserError("backbone=timm needs the extra: pip install '.[timm]'.") from None
        from_hub_or_disk = ":" in model
        if not from_hub_or_disk and not timm.is_model(model):
            raise UserError(
                f"backbone.name={model} is not in timm. {suggest(model, timm.list_models())}"
            )
        # Transformers are built for one input size; timm resamples their position embeddings.
        described = None if from_hub_or_disk else timm.get_pretrained_cfg(model)
        sized = {"img_size": image_size} if described and described.fixed_input_size else {}
        arguments: dict[str, Any] = sized | options
        self.network = timm.create_model(model, pretrained=pretrained, num_classes=0, **arguments)
        stages: Any = getattr(self.network, "feature_info", [])
        self.stage_names = [f"network.{stage['module']}" for stage in stages]
        published = self.network.pretrained_cfg
        self.normalization = (published["mean"], published["std"]) if pretrained else None  # type: ignore[index]

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)
