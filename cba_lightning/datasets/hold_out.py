"""Stratified subsets that are the same in every run, whatever its seed."""

import numpy as np

from cba_lightning.seeds import generator


def rank_within_class(labels: np.ndarray, purpose: str) -> np.ndarray:
    """Each image's place in a shuffle of its class that is the same for every run."""
    shuffled = generator(0, purpose).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    ranks = np.empty(len(labels), dtype=np.int64)
    ranks[grouped] = np.arange(len(labels)) - np.searchsorted(labels[grouped], labels[grouped])
    return ranks


def hold_out(labels: np.ndarray, share: float, purpose: str) -> np.ndarray:
    """A mask of `share` of each class, with at least one of its images on either side."""
    sizes = np.bincount(labels)
    held = np.minimum(np.maximum(np.round(sizes * share), 1), sizes - 1)
    return rank_within_class(labels, purpose) < held[labels]
