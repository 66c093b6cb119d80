from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from cba_lightning import UserError
from cba_lightning.memory.buffer import Buffer
from cba_lightning.memory.policies import Balanced
from tests.support import EXAMPLES, assembled, fit, train


def balanced(capacity, labels, batch, seed):
    """The positions in the stream of the items that are kept."""
    buffer, rng = Buffer(capacity, (1,), Balanced()), np.random.default_rng(seed)
    labels = torch.tensor(labels)
    for ids in torch.arange(len(labels)).split(batch):
        buffer.offer(labels[ids].numpy(), rng, images=ids.byte()[:, None], labels=labels[ids])
    kept, their_labels = buffer.contents().load()
    assert their_labels.tolist() == labels[kept.flatten().long()].tolist()
    return kept.flatten().tolist()


streams = st.lists(st.integers(0, 5), min_size=1, max_size=120)


@given(st.integers(1, 30), streams, st.booleans(), st.integers(1, 20), st.integers(0, 99))
def test_a_class_is_kept_whole_or_is_within_one_of_the_largest(slots, labels, by_task, batch, seed):
    labels = sorted(labels) if by_task else labels
    kept = balanced(slots, labels, batch, seed)
    assert len(set(kept)) == len(kept) == min(slots, len(labels))
    sizes = Counter(labels[item] for item in kept)
    for label, offered in Counter(labels).items():
        assert sizes[label] == offered or sizes[label] >= max(sizes.values()) - 1


@given(st.integers(1, 30), streams, st.integers(2, 20), st.integers(0, 99))
def test_balanced_batches_give_what_offering_one_by_one_gives(slots, labels, batch, seed):
    assert balanced(slots, labels, batch, seed) == balanced(slots, labels, 1, seed)


def test_within_a_class_every_item_is_kept_equally_often():
    labels = [0] * 20 + [1] * 12 + [2] * 2
    counts = np.bincount([i for seed in range(600) for i in balanced(8, labels, 17, seed)])
    assert counts[32:].tolist() == [600, 600]
    assert chisquare(counts[:20]).pvalue > 0.001
    assert chisquare(counts[20:32]).pvalue > 0.001


@pytest.mark.parametrize("name", ["er", "der_cba", "rar_cba", "clser_cba", "er_ace", "er_las"])
def test_every_method_with_a_reservoir_takes_the_policy(tiny, name):
    learner, data = assembled(*tiny, f"method={name}", "memory=balanced")
    fit(learner, data.stream)
    assert np.bincount(learner.buffer.contents().labels).tolist() == [2] * 6


def test_a_users_policy_may_leave_gaps_and_its_buffer_is_replayed(tiny):
    learner, data = assembled(*tiny, "memory=ring", "buffer=13", config_dir=EXAMPLES)
    curves = fit(learner, data.stream)
    assert "loss/replay" in curves[0]
    stream = [batch.images.load() for batch in data.stream._batches]
    images, labels = map(torch.cat, zip(*stream, strict=True))
    for label in range(6):
        assert torch.equal(learner.buffer.images[2 * label :][:2], images[labels == label][-2:])
    assert len(learner.buffer) == 12


def test_a_policy_by_target_is_named_after_its_class(tiny):
    settings = ("memory._target_=ring.Ring", "eval.predict=nearest_mean")
    result = train(*tiny, *settings, config_dir=EXAMPLES)
    assert (result.config["memory"]["name"], result.acc) == ("ring", 100)
    with pytest.raises(UserError, match=r"memory=identity is a Identity, and must be a .*Policy"):
        train(*tiny, "memory._target_=torch.nn.Identity")
