"""Pulls two views of each image to a learned point of its class, and predicts by nearest mean."""

import torch
from torch import nn
from torch.nn import functional as F

from cba_lightning import Batch, Method, Output, Step, Traits, nearest_mean_classifier


class Anchors(Method):
    traits = Traits(head="unused")

    def setup(self) -> None:
        self.anchors = nn.Embedding(self.context.classes, self.context.feature_size)

    def batches(self, step: Step) -> dict[str, Batch]:
        plain = step.stream(augment=False).join(step.draw(augment=False))
        return {"views": plain.join(step.view(plain))}

    def loss(self, outputs: dict[str, Output]) -> dict[str, torch.Tensor]:
        views = outputs["views"]
        cosines = F.cosine_similarity(views.features, self.anchors(views.labels))
        return {"pull": 1 - cosines.mean()}

    def predictor(self) -> nn.Module:
        return nearest_mean_classifier(self.model, self.buffer, self.context.classes)
