"""Supervised Contrastive Replay (Mai et al., 2021), as a user's own method."""

import torch
from torch import nn
from torch.nn import functional as F

from cba_lightning import Batch, Method, Output, Step, Traits, nearest_mean_classifier


class SCR(Method):
    traits = Traits(head="unused")

    def __init__(self, temperature: float = 0.1, projection_size: int = 128) -> None:
        super().__init__()
        self.temperature = temperature
        self.projection_size = projection_size

    def setup(self) -> None:
        size = self.context.feature_size
        self.projection = nn.Sequential(
            nn.Linear(size, size), nn.ReLU(), nn.Linear(size, self.projection_size)
        )

    def batches(self, step: Step) -> dict[str, Batch]:
        plain = Batch(step.images, step.labels).join(step.draw(augment=False))
        return {"views": plain.join(Batch(step.augment(plain.images), plain.labels))}

    def loss(self, outputs: dict[str, Output]) -> dict[str, torch.Tensor]:
        views = outputs["views"]
        points = F.normalize(self.projection(views.features), dim=1)
        itself = torch.eye(len(points), dtype=torch.bool, device=points.device)
        similarity = (points @ points.T / self.temperature).masked_fill(itself, -1e9)
        alike = (views.labels[:, None] == views.labels) & ~itself
        return {"contrastive": F.cross_entropy(similarity, alike / alike.sum(dim=1, keepdim=True))}

    def predictor(self) -> nn.Module:
        return nearest_mean_classifier(self.model, self.buffer, self.context.classes)
