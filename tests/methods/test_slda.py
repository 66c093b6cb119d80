"""The heads that need no gradient, against their formulas on all the images at once."""

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from sklearn.covariance import OAS
from sklearn.metrics.pairwise import cosine_similarity

from cba_lightning import UserError
from cba_lightning.methods.random_slda import RandomFeatures
from tests.support import assembled


def learned(tiny, counts, *settings):
    """A learner that has seen so many images of each class, with those images and their labels."""
    learner, data = assembled(*tiny, *settings)
    images, labels = data.train.load()
    rows = np.concatenate([np.flatnonzero(labels == c)[:count] for c, count in enumerate(counts)])
    for batch in np.array_split(rows, -(-len(rows) // 7)):
        learner.learn(images[batch], labels[batch], data.tasks[0], data.module.optimizer)
    return learner, images[rows], labels[rows].numpy()


def assert_equal_but_for_a_temperature(scores, expected):
    scaled = scores * np.linalg.norm(expected) / np.linalg.norm(scores)
    np.testing.assert_allclose(scaled, expected, atol=1e-4 * np.abs(expected).max())


def class_means(features, labels):
    return np.stack([features[labels == label].mean(axis=0) for label in np.unique(labels)])


@pytest.mark.parametrize(
    "settings",
    [
        "method=slda",
        "method=random_slda method.columns=300 method.kind=relu",
        "method=random_slda method.columns=300 method.kind=fourier",
    ],
)
def test_slda_is_lda_with_scikit_learns_shrinkage(tiny, settings):
    learner, images, labels = learned(tiny, [10] * 4, *settings.split())
    features = learner.model.features(images)
    if "random" in settings:
        features = learner.model.head.expand(features)
        assert features.shape == (40, 300)  # These are summed in two blocks.
    features = features.double().numpy()
    means = class_means(features, labels)
    precision = OAS(assume_centered=True).fit(features - means[labels]).precision_
    expected = np.einsum("ncd,de,ce->nc", features[:, None] - means / 2, precision, means)
    scores = learner.method.predictor()(images).numpy()
    assert_equal_but_for_a_temperature(scores[:, :4], expected)
    assert scores[:, 4:].max() < -1e30


@pytest.mark.parametrize("ridge", [2, 1e-6])  # The second is lost in the rounding of fp32.
def test_cosine_slda_scores_whitened_cosines_and_boosts_classes_with_few_images(tiny, ridge):
    counts = np.array([10, 1, 7, 3])
    settings = ("method=cosine_slda", f"method.ridge={ridge}", "method.few=9")
    learner, images, labels = learned(tiny, counts, *settings)
    features = learner.model.features(images).double().numpy()
    means = class_means(features, labels)
    covariance = np.cov(features - means[labels], rowvar=False, bias=True)
    ridge *= covariance.diagonal().mean() * np.mean(1 / counts)
    whiten = fractional_matrix_power(covariance + ridge * np.eye(len(covariance)), -0.5).real
    points, targets = ((one - means.mean(axis=0)) @ whiten for one in (features, means))
    expected = cosine_similarity(points, targets) * (1 + 9 / counts) ** 0.25
    expected *= np.linalg.norm(points, axis=1, keepdims=True)
    scores = learner.method.predictor()(images).numpy()
    assert_equal_but_for_a_temperature(scores[:, :4], expected)
    assert scores[:, 4:].max() < -1e30


@pytest.mark.parametrize("name", ["slda", "cosine_slda"])
@pytest.mark.parametrize("counts", [[1] * 6, [1], [5], [0, 1, 1]])
def test_the_first_few_images_are_already_told_apart(tiny, name, counts):
    learner, images, labels = learned(tiny, counts, f"method={name}")
    scores = learner.method.predictor()(images)
    assert not scores.isnan().any()
    assert scores.argmax(dim=1).tolist() == labels.tolist()


def test_a_backbone_that_learns_is_refused(tiny):
    with pytest.raises(UserError, match=r"backbone\.frozen=true"):
        assembled(*tiny, "method=slda", "backbone.frozen=false")


def test_random_features_approximate_their_kernels():
    torch.manual_seed(0)
    points = torch.nn.functional.normalize(torch.randn(6, 5))
    fourier, relu = (RandomFeatures(5, 100_000, kind)(points) for kind in ("fourier", "relu"))
    gaussian = (-torch.cdist(points, points).square()).exp()
    torch.testing.assert_close(2 * fourier @ fourier.T / 100_000, gaussian, atol=0.02, rtol=0)
    angles = (points @ points.T).clamp(-1, 1).acos()
    arc_cosine = (angles.sin() + (torch.pi - angles) * angles.cos()) / torch.pi
    torch.testing.assert_close(2 * relu @ relu.T / 100_000, arc_cosine, atol=0.02, rtol=0)
