"""Maximally Interfered Retrieval (Aljundi et al., 2019), as a user's own method."""

import torch
from torch.func import functional_call
from torch.nn import functional as F

from cba_lightning import Batch, Method, Output, Step, frozen_statistics


class MIR(Method):
    def __init__(self, candidates: int = 128, virtual_lr: float = 0.03) -> None:
        super().__init__()
        self.candidates = candidates
        self.virtual_lr = virtual_lr

    def batches(self, step: Step) -> dict[str, Batch | None]:
        stream, replay = step.stream(), step.draw(self.candidates)
        if replay is not None:
            rise = self.interference(stream, replay)
            replay = replay[rise.topk(min(step.draw_size, len(replay))).indices]
        return {"stream": stream, "replay": replay}

    def interference(self, stream: Batch, candidates: Batch) -> torch.Tensor:
        """How far each candidate's loss would rise after an SGD step on the stream batch."""
        weights = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        with frozen_statistics(self.model):
            loss = F.cross_entropy(self.model(stream.images), stream.labels)
            gradients = torch.autograd.grad(loss, list(weights.values()))
            with torch.no_grad():
                virtual = {
                    name: weight - self.virtual_lr * gradient
                    for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
                }
                before, after = (
                    F.cross_entropy(
                        functional_call(self.model, tried, candidates.images),
                        candidates.labels,
                        reduction="none",
                    )
                    for tried in (weights, virtual)
                )
        return after - before

    def loss(self, outputs: dict[str, Output]) -> dict[str, torch.Tensor]:
        return {name: F.cross_entropy(out.logits, out.labels) for name, out in outputs.items()}
