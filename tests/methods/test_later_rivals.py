"""The later rivals' batches, teachers and predictions, against slow and obvious forms."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cba_lightning import UserError, load_classifier
from cba_lightning.methods.mutual_information import variants_of
from cba_lightning.models.experts import branches_for, enlarged
from tests.support import assembled, confusion_of, train


class Walk:
    """A learner without augmentation, taken through the tiny stream a step at a time."""

    def __init__(self, tiny, *settings):
        self.learner, self.data = assembled(*tiny, "augment=none", *settings)
        self.method, self.model, self.buffer = (
            getattr(self.learner, name) for name in ("method", "model", "buffer")
        )

    def until(self, step):
        for batch in (self.data.stream[index] for index in range(self.learner.steps, step)):
            if not batch.step_in_task:
                self.learner.start_task(batch.data)
            self.learner.learn(*batch.load(self.buffer), batch.task, self.data.module.optimizer)
            if batch.ends_task:
                self.learner.end_task(batch.data)
        return self

    def batches(self):
        """Of the next step, which is not taken."""
        batch = self.data.stream[self.learner.steps]
        if not batch.step_in_task:
            self.learner.start_task(batch.data)
        self.images, self.labels = batch.load(self.buffer)
        return self.learner.prepare(self.images, self.labels, batch.task).inner

    def class_means(self, features_of):
        images, labels = self.buffer.contents().load()
        features = F.normalize(features_of(images), dim=1)
        return torch.stack([features[labels == label].mean(dim=0) for label in range(6)])

    def cosines(self, features_of):
        features, means = features_of(self.data.test.load()[0]), self.class_means(features_of)
        return F.cosine_similarity(features[:, None], means, dim=2)


@pytest.mark.parametrize("name", ["scr", "pcr", "mkd", "mose"])
def test_nothing_is_learned_while_the_buffer_is_empty(tiny, name):
    walk = Walk(tiny, f"method={name}")
    before = [weight.clone() for weight in walk.learner.parameters()]
    assert all(map(torch.equal, before, walk.until(1).learner.parameters()))
    assert len(walk.buffer) == 4
    assert not all(map(torch.equal, before, walk.until(2).learner.parameters()))


def test_mir_replays_the_candidates_whose_loss_rises_most(tiny):
    walk = Walk(tiny, "method=mir", "optimizer.lr=0.05").until(7)
    walk.learner.double()
    model, (images, labels) = copy.deepcopy(walk.model), walk.buffer.contents().load()
    replay = walk.batches()["replay"]
    before = F.cross_entropy(model(images), labels, reduction="none")
    statistics = model.backbone[1].running_mean.clone()
    model.zero_grad()
    F.cross_entropy(model(walk.images), torch.tensor(walk.labels)).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    rise = F.cross_entropy(model(images), labels, reduction="none") - before
    assert torch.equal(replay.images, images[rise.argsort(descending=True)[:4]])
    torch.testing.assert_close(walk.model.backbone[1].running_mean, statistics)


def test_scr_has_two_passes_and_predicts_by_the_mean_of_unit_features(tiny):
    walk = Walk(tiny, "method=scr", "buffer=60").until(14)
    walk.method.augment = lambda images, rng: 255 - images
    plain, view = walk.batches().values()
    assert len(plain) == 8
    assert torch.equal(plain.images[4:], walk.images)
    assert torch.equal(view.images, 255 - plain.images)
    scores = walk.method.predictor().snapshot()(walk.data.test.load()[0])
    cosines = walk.cosines(walk.model.snapshot().features)
    torch.testing.assert_close(F.normalize(scores), F.normalize(cosines), atol=1e-4, rtol=0)


def test_scrs_review_is_a_pass_over_the_buffer_at_its_own_rate(tiny):
    walk = Walk(tiny, "method=scr", "method.review_batch_size=12").until(4)
    walk.learner.double()
    other, (images, labels) = copy.deepcopy(walk.learner), walk.buffer.contents().load()
    walk.learner.end_task(walk.data.stream[4].data)
    views = torch.cat([other.model.features(images), other.model.features(images)])
    points, labels = F.normalize(other.method.projection(views)), labels.repeat(2)
    losses = []
    for row in range(24):
        rest = torch.arange(24) != row
        logs = (points[rest] @ points[row] / 0.1).log_softmax(dim=0)
        losses.append(-logs[labels[rest] == labels[row]].mean())
    other.zero_grad()
    torch.stack(losses).mean().backward()
    torch.optim.SGD(other.parameters(), 0.01).step()
    torch.testing.assert_close([*walk.learner.parameters()], [*other.parameters()])


def test_pcr_joins_each_batch_to_its_view_and_predicts_only_seen_classes(tiny):
    walk = Walk(tiny, "method=pcr").until(7)
    walk.method.augment = lambda images, rng: 255 - images
    for batch in walk.batches().values():
        assert torch.equal(batch.images[4:], 255 - batch.images[:4])
    model, images = walk.method.predictor().snapshot(), walk.data.test.load()[0]
    cosines = F.cosine_similarity(model.features(images)[:, None], model.head.weight, dim=2)
    torch.testing.assert_close(model(images)[:, :4], cosines[:, :4] / 0.09, atol=1e-4, rtol=0)
    assert model(images).softmax(dim=1)[:, 4:].max() == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_mkds_teacher_starts_near_zero_and_predicts_with_the_model(tiny, frozen):
    walk = Walk(tiny, "method=mkd", f"backbone.frozen={frozen}")
    weights = dict(walk.model.named_parameters())
    teacher = {name: w.detach() / (99 if w.requires_grad else 1) for name, w in weights.items()}
    walk.until(1).buffer.offered += 180  # So that the stream passes 200 images.
    for step in range(2, 9):
        walk.until(step)
        k = max(1, (180 + 4 * step) // 100)
        for name, weight in weights.items():
            if weight.requires_grad:
                teacher[name] = 0.99 * teacher[name] + 0.01 * weight.detach() / (1 - 0.01**k)
    assert k == 2
    torch.testing.assert_close(dict(walk.method.teacher.network.named_parameters()), teacher)
    halfway = {name: (teacher[name] + weight) / 2 for name, weight in weights.items()}
    expected = walk.model.state_dict() | halfway
    torch.testing.assert_close(walk.method.predictor().state_dict(), expected)
    twin = copy.deepcopy(walk.method.teacher.network).train()
    view, _ = walk.batches().values()
    torch.testing.assert_close(view.extras["teacher_logits"], twin(view.images))


def test_mose_draws_from_the_current_task_and_from_earlier_ones(tiny):
    walk = Walk(tiny, "method=mose", "buffer=60", "replay.batch_size=9", "method.draw_per_class=1")
    # By step: the images of N, and of R from the stream and from the buffer.
    for step, sizes in {
        1: (8, 0, 0),
        4: (13, 0, 0),
        5: (4, 4, 4),
        7: (7, 4, 4),
        12: (7, 3, 6),
    }.items():
        (rows,) = walk.until(step).batches().values()
        current, taken, earlier = sizes
        assert (rows.split, len(rows)) == (4 * current, 4 * sum(sizes))
        new = walk.method.task.classes
        assert all(label in new for label in rows.labels[: rows.split + taken].tolist())
        assert (rows.labels[rows.split + taken :][:earlier] < new.start).all()
        assert rows.extras["allowed"][0].tolist() == [c in new or step < 5 for c in range(6)]
        plain, mirrored, *views = rows.images[: rows.split].chunk(4)
        assert torch.equal(plain[:4], walk.images)
        assert torch.equal(mirrored, plain.flip(3))
        assert torch.equal(torch.cat(views), torch.cat([plain, mirrored]))


def test_moses_branches_double_their_width_up_to_the_last_stages():
    shapes = [torch.Size([64 * 2**n, 32 // 2**n, 32 // 2**n]) for n in range(4)]
    branches = branches_for(shapes, 512)

    def down(a, b):
        return 9 * a + a * a + 2 * a + 9 * a + a * b + 2 * b

    for branch, (width, *sides) in zip(branches, shapes, strict=False):
        blocks = sum(down(a, 2 * a) for a in (64, 128, 256) if a >= width)
        assert (
            sum(w.numel() for w in branch.parameters()) == down(width, width) + 2 * width + blocks
        )
        assert branch(torch.rand(2, width, *sides)).shape == (2, 512)
    maps = torch.rand(2, 3, 4, 5)
    torch.testing.assert_close(enlarged(maps, (8, 10)), nn.Upsample(None, 2, "bilinear")(maps))
    with pytest.raises(UserError, match="this backbone has none"):
        branches_for([], 512)


def test_moe_averages_the_stages_cosines_and_is_exported(tiny, colours):
    settings = ("method=mose", "method.predict=moe", "backbone=resnet18", "buffer=60")
    walk = Walk(tiny, *settings).until(15)
    scores = walk.method.predictor().snapshot()(walk.data.test.load()[0])
    model, branches = walk.model.snapshot(), copy.deepcopy(walk.method.branches).eval()
    experts = [lambda x, n=n: branches[n](model.features_and_stages(x)[1][n]) for n in range(3)]
    expected = sum(map(walk.cosines, [*experts, model.features])) / 4
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)

    result = train(*tiny, *settings, "stream.batch_size=10", "eval.every=0")
    classifier = load_classifier(result.folder)
    assert confusion_of(classifier, colours) == result.diagnostics["confusion_matrix"]
    assert classifier.features(torch.zeros(1, 3, 8, 8)).shape == (1, 4 * 32)


def test_the_sixteen_variants():
    image, expected = np.arange(16).reshape(4, 4), set()
    for left in (image[:, :2], np.rot90(image[:, :2], 2)):
        for right in (image[:, 2:], np.rot90(image[:, 2:], 2)):
            expected |= {np.rot90(np.hstack([left, right]), n).tobytes() for n in range(4)}
    variants = variants_of(torch.tensor(image)[None, None])[:, 0].numpy()
    assert [len(variants), len(expected)] == [16, 16]
    assert {variant.tobytes() for variant in variants} == expected
    assert (variants[0] == image).all()


def test_ocms_rows_its_draw_and_its_previous_network(tiny):
    walk = Walk(tiny, "method=ocm", "replay.batch_size=9", "method.draw_per_class=2")
    assert [len(batch) for batch in walk.until(2).batches().values()] == [32 * 4, 4]
    previous = copy.deepcopy(walk.until(5).learner)
    rows, view = walk.until(6).batches().values()
    assert (rows.sizes, len(view)) == ((32 * 4, 32 * 8), 8)
    replay, variants = rows[128:], variants_of(view.images)
    assert torch.equal(replay.images, variants.repeat(2, 1, 1, 1))
    tags = [[label, variant] for variant in range(16) for label in view.labels.tolist()]
    assert replay.extras["tags"].tolist() == 2 * tags
    points = previous.method.projection(previous.model.features(variants))
    torch.testing.assert_close(view.extras["previous_points"][3], points[3::8])
    torch.testing.assert_close(view.extras["previous_logits"], previous.model(view.images))


def test_onpro_remembers_the_prototypes_that_its_loss_saw_and_blends_by_them(tiny):
    settings = ("replay.batch_size=8", "method.blend_chance=1", "buffer=60")
    walk = Walk(tiny, "method=onpro", *settings).until(5)
    first = walk.batches()
    assert torch.equal(first["ce"].images, first["draw"].images[:8])
    before, draw = copy.deepcopy(walk.until(6).learner), walk.batches()["draw"]
    points = F.normalize(before.method.projection(before.model.features(draw.images))).detach()
    means = {label: points[draw.labels == label].mean(dim=0) for label in draw.labels.tolist()}
    remembered = {c: torch.tensor(p).float() for c, p in walk.until(7).method.prototypes.items()}
    torch.testing.assert_close(remembered, means)

    slots, partners, weights = np.arange(8), np.arange(8, 16), np.linspace(0, 1, 8)
    walk.method.choose_blends = lambda *_: (slots, partners, weights)
    rows, blends, _ = walk.batches().values()
    images, labels, share = walk.buffer.images, walk.buffer.labels, torch.tensor(weights)
    mixed = (1 - share) * images[:8].permute(1, 2, 3, 0) + share * images[8:16].permute(1, 2, 3, 0)
    assert (blends.images - mixed.permute(3, 0, 1, 2)).abs().max() <= 0.501
    numbers = (1 - share) * labels[:8] + share * labels[8:16]
    torch.testing.assert_close(rows.extras["tags"][128:136, 0], numbers, atol=1e-6, rtol=0)


def test_onpro_blends_most_between_the_closest_classes(tiny):
    walk = Walk(tiny, "method=onpro", "buffer=60", "method.random_share=0.5")
    images, labels = walk.data.train.load()
    walk.buffer.replace(images=images, labels=labels)
    walk.method.prototypes = {0: np.array([0.0]), 2: np.array([0.5]), 5: np.array([1.5])}
    rng, held, pairs, blended = np.random.default_rng(0), labels.numpy(), Counter(), []
    for _ in range(1000):
        slots = walk.buffer.sample(40, rng)
        own, partners, weights = walk.method.choose_blends(slots, rng)
        assert set(own[:20]) == set(partners[:20]) < set(slots)
        assert len(own) == 40
        assert weights[:20].max() <= 0.6
        pairs.update(zip(held[own[20:]].tolist(), held[partners[20:]].tolist(), strict=True))
        blended.append([(part > 0).mean() for part in (weights[:20], weights[20:])])
    # A softmax of 2, 2/3 and 1, times 20, is 12.3, 3.2 and 4.5.
    assert pairs == {(0, 2): 12_000, (0, 5): 3000, (2, 5): 5000}
    assert np.mean(blended, axis=0) == pytest.approx([0.2 * 0.2, 0.2], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mir", "pcr", "mkd", "mose", "ocm", "onpro"])
def test_the_adaptor_learns_and_changes_the_run(tiny, name):
    plain, adapted = (
        train(*tiny, f"method={name}", f"cba.enabled={enabled}", "cba.lr=0.1", "eval.every=0")
        for enabled in (False, True)
    )
    assert adapted.curves[-1]["cba/offset_new"] != adapted.curves[-2]["cba/offset_new"]
    assert plain.weights_sha256 != adapted.weights_sha256
