from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cba_lightning import UserError
from cba_lightning.datasets.hold_out import hold_out
from cba_lightning.datasets.images import ImageSet
from cba_lightning.stream.batches import Mix, Stream
from cba_lightning.stream.tasks import assign_tasks, in_order, split_classes
from tests.support import assembled, train


def make_stream(sizes, batch_size, epochs=1, seed=0, slots=0):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    images = ImageSet.of(torch.zeros(len(labels), 3, 1, 1, dtype=torch.uint8), labels)
    tasks = split_classes(len(sizes), len(sizes))
    plan = [(task, images.of_classes(task.classes), Mix(slots)) for task in tasks]
    return Stream(plan, batch_size, epochs, seed)


task_sizes = st.lists(st.integers(1, 40), min_size=1, max_size=5)


@given(task_sizes, st.integers(1, 12), st.integers(1, 3), st.integers(0, 99), st.integers(0, 9))
def test_each_pass_brings_each_image_once_or_counts_it_dropped(sizes, batch, epochs, seed, slots):
    stream = make_stream(sizes, batch, epochs, seed, slots)
    batches = list(stream)
    assert [b.step for b in batches] == list(range(len(stream)))
    assert batches[-1].images_seen + stream.dropped == epochs * sum(sizes)
    for index, size in enumerate(sizes):
        own = [b for b in batches if b.task.index == index]
        steps = max(1, (size + slots) // batch)
        assert [b.step_in_task for b in own] == list(range(epochs * steps))
        assert [b.ends_task for b in own] == [False] * (len(own) - 1) + [True]
        assert {len(b.images) + len(b.slots) for b in own} == {min(batch, size + slots)}
        assert all((b.images.labels == index).all() for b in own)
        for epoch in range(epochs):
            rows = [row for b in own[epoch * steps :][:steps] for row in b.images.rows]
            assert len(set(rows)) == len(rows)


@given(task_sizes, st.integers(1, 12), st.data())
def test_a_restored_stream_goes_on_where_it_was(sizes, batch, data):
    whole = [b.images.rows.tolist() for b in make_stream(sizes, batch)]
    first, second = make_stream(sizes, batch), make_stream(sizes, batch)
    taken = data.draw(st.integers(0, len(whole)))
    head = [b.images.rows.tolist() for _, b in zip(range(taken), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert head + [b.images.rows.tolist() for b in second] == whole


@given(st.integers(1, 60), st.data())
def test_tasks_cover_the_classes_and_differ_by_at_most_one(classes, data):
    tasks = split_classes(classes, data.draw(st.integers(1, classes)))
    assert [label for task in tasks for label in task.classes] == list(range(classes))
    assert np.ptp([len(task.classes) for task in tasks]) <= 1


@given(st.integers(2, 6), st.integers(1, 50), st.integers(0, 100), st.integers(0, 99))
def test_blur_deals_its_share_evenly_to_the_other_tasks(count, per_class, blur, seed):
    labels = np.repeat(np.arange(2 * count), per_class)
    assigned = assign_tasks(
        labels, split_classes(2 * count, count), blur, np.random.default_rng(seed)
    )
    for task in range(count):
        dealt = np.delete(np.bincount(assigned[labels // 2 == task], minlength=count), task)
        assert abs(dealt.sum() - 2 * per_class * blur / 100) <= 0.5
        assert np.ptp(dealt) <= 1


@given(st.lists(st.integers(2, 40), min_size=1, max_size=6), st.floats(0.01, 0.99))
def test_hold_out_is_stratified_and_leaves_both_sides_an_image(sizes, share):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    held = Counter(labels[hold_out(labels, share, "validation")])
    for label, size in enumerate(sizes):
        assert 0 < held[label] < size
        assert abs(held[label] - share * size) < 1


def test_validation_replaces_the_test_set_whatever_the_seed(tiny):
    _, plain = assembled(*tiny)
    first, second = (assembled(*tiny, "data.validation=0.2", f"seed={s}")[1] for s in (0, 1))
    assert first.test.rows.tolist() == second.test.rows.tolist()
    assert sorted([*first.test.rows, *first.train.rows]) == plain.train.rows.tolist()
    result = train(*tiny, "data.validation=0.2")
    assert (result.scored_on, result.images) == ("validation", {"train": 48, "test": 12})
    assert "not on the test set" in result.summary()


def test_class_order_by_number_or_by_the_runs_seed():
    names = list("abcdefgh")
    assert in_order(names, "label", 3).tolist() == list(range(8))
    assert in_order(names, "seed", 3).tolist() == in_order(names, 3, 0).tolist()
    assert in_order(names, "seed", 3).tolist() != in_order(names, "seed", 4).tolist()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stream.class_order=[red,red,blue,cyan,green,pink]", "names red 2 times"),
        ("stream.class_order=[red,gren]", r"no class is named gren\. Did you mean green"),
        ("stream.class_order=[red,blue]", "leaves out 4 of the 6"),
        ("stream.tasks=7", "stream.tasks=7 is more than the 6 classes"),
    ],
)
def test_refusals_that_need_the_data_leave_no_folder(tiny, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train(*tiny, override, f"out={tmp_path}/runs")
    assert not (tmp_path / "runs").exists()


def test_a_task_smaller_than_a_batch_is_announced(tiny, caplog):
    assert train(*tiny, "stream.batch_size=21").steps == 3
    assert "fewer images than one batch in tasks 1, 2, 3." in caplog.text
