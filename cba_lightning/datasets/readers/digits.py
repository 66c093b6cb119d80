"""scikit-learn's bundled digits (Alpaydin and Kaynak): 1,797 images of 8x8 pixels, no download."""

import numpy as np

from cba_lightning.datasets.cache import cached
from cba_lightning.datasets.cache_entry import Decoding
from cba_lightning.datasets.hold_out import hold_out
from cba_lightning.datasets.images import Dataset
from cba_lightning.datasets.source import Data


def load(data: Data, may_download: bool) -> Dataset:
    return cached(data.cache_path, "digits", None, _decode)


def _decode() -> Decoding:
    from sklearn.datasets import load_digits  # Slow to import, and needed only until cached.

    digits = load_digits()
    grey = np.round(digits.images * 255 / 16).astype(np.uint8)
    pixels, labels = np.repeat(grey[:, None], 3, axis=1), digits.target
    test = hold_out(labels, 0.2, "test split")
    return Decoding(
        classes=[str(digit) for digit in digits.target_names],
        side=8,
        most_images=len(labels),
        train=zip(pixels[~test], labels[~test], strict=True),
        test=zip(pixels[test], labels[test], strict=True),
    )
