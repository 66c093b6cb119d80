import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torchvision.transforms import v2

from cba_lightning.stream.augment import CropAndFlip
from cba_lightning.stream.randaugment import RandomOperation, operations


def noise(count, side):
    images = torch.randint(20, 230, (count, 3, side, side), generator=torch.manual_seed(0))
    return images.byte()


def key(image):
    return image.contiguous().numpy().tobytes()


@pytest.mark.parametrize("flip", [True, False])
def test_each_image_gets_its_own_of_torchvisions_crops_and_flips(flip):
    image = noise(1, 8)
    padded = v2.functional.pad(image[0], 2)
    crops = [v2.functional.crop(padded, top, left, 8, 8) for top in range(5) for left in range(5)]
    crops += [v2.functional.hflip(crop) for crop in crops if flip]
    index_of = {key(crop): index for index, crop in enumerate(crops)}
    stored = image.repeat(2000, 1, 1, 1)
    drawn = [index_of[key(one)] for one in CropAndFlip(2, flip)(stored, np.random.default_rng(0))]
    assert chisquare(np.bincount(drawn, minlength=len(crops))).pvalue > 0.001
    assert (stored == image).all()


@pytest.mark.parametrize(("side", "magnitude"), [(32, 14), (8, 14), (64, 9)])
def test_randaugment_has_torchvisions_outcomes_equally_often(side, magnitude):
    image, theirs = noise(1, side), v2.RandAugment(num_ops=1, magnitude=magnitude)
    torch.manual_seed(0)
    outcomes = {key(theirs(image[0])) for _ in range(300)}
    table = [key(one(image)[0]) for pair in operations(magnitude, side) for one in pair]
    assert set(table) == outcomes

    drawn = RandomOperation(magnitude)(image.repeat(700, 1, 1, 1), np.random.default_rng(0))
    counts = np.unique([table.index(key(one)) for one in drawn], return_counts=True)
    expected = [700 * table.count(table[index]) / 28 for index in counts[0]]
    assert chisquare(counts[1], expected).pvalue > 0.001


def test_no_operation_mixes_the_images_of_a_batch():
    images = noise(4, 8) // torch.tensor([1, 2, 3, 4], dtype=torch.uint8).view(4, 1, 1, 1)
    for pair in operations(14, 8):
        for operation in pair:
            assert torch.equal(operation(images), torch.cat([operation(i[None]) for i in images]))
