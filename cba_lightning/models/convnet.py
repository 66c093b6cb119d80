"""A backbone small enough to learn 8x8 digits in seconds."""

from torch import nn

from cba_lightning.models.batchnorm import SplitBatchNorm2d


class ConvNet(nn.Sequential):
    """Two convolutions, pooled to a 4x4 grid: images (B, 3, H, W) to 32 * width features."""

    takes_joined_batches = True
    stage_names = ("2", "5")

    def __init__(self, width: int) -> None:
        super().__init__(
            nn.Conv2d(3, width, 3, padding=1, bias=False),
            SplitBatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
            SplitBatchNorm2d(2 * width),
            nn.ReLU(inplace=True),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
        )
