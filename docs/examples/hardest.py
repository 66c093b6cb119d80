"""Replays the stored images that the model gets most wrong: reading the model to choose a draw."""

import torch
from torch.nn import functional as F

from cba_lightning import Batch, Method, Output, Step, frozen_statistics


class Hardest(Method):
    def __init__(self, candidates: int = 128) -> None:
        super().__init__()
        self.candidates = candidates

    def batches(self, step: Step) -> dict[str, Batch | None]:
        stream, replay = step.stream(), step.draw(self.candidates)
        if replay is not None:
            with torch.no_grad(), frozen_statistics(self.model):
                losses = F.cross_entropy(self.model(replay.images), replay.labels, reduction="none")
            replay = replay[losses.topk(min(step.draw_size, len(replay))).indices]
        return {"stream": stream, "replay": replay}

    def loss(self, outputs: dict[str, Output]) -> dict[str, torch.Tensor]:
        return {name: F.cross_entropy(out.logits, out.labels) for name, out in outputs.items()}
