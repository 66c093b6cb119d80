import copy
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from huggingface_hub import constants as hub
from safetensors.torch import save_file
from timm.models import _builder
from timm.models._hub import save_for_hf
from torch.nn import functional as F

from cba_lightning import UserError, load_classifier
from cba_lightning.models.channels_last import to_channels_last
from cba_lightning.models.resnet import ResNet
from cba_lightning.models.timm_backbone import TimmBackbone, size_in_whole_patches
from tests.support import (
    PLUGINS,
    assembled,
    assert_same_state,
    confusion_of,
    copied_state,
    fit,
    train,
)

OWN = ("backbone=custom", "backbone._target_=probes.PlainNet")


@pytest.fixture
def base(tiny):
    return [*(setting for setting in tiny if not setting.startswith("backbone")), "method=er_cba"]


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_resnets_are_torchvisions_but_for_the_stem(depth):
    with torch.device("meta"):
        ours, theirs = ResNet(depth, 64), torchvision.models.get_model(f"resnet{depth}")
    shapes = [[weight.shape for weight in net.parameters()] for net in (ours, theirs)]
    assert shapes[0][1:] == shapes[1][1:-2]
    assert shapes[0][0] == (64, 3, 3, 3)


@pytest.mark.parametrize(
    "backbone",
    [
        ("backbone=resnet34", "backbone.width=2", "data.size=16"),
        ("backbone=resnet50", "backbone.width=2", "data.size=16", "optimizer.lr=0.001"),
        ("backbone=timm", "backbone.name=test_resnet", "data.size=32"),
        ("backbone=timm", "backbone.name=test_vit", "data.size=32", "backbone.frozen=true"),
        ("backbone=timm", "backbone.name=test_convnext", "data.size=32"),
        (*OWN, "+backbone.hidden=8"),
    ],
    ids=lambda backbone: backbone[1],
)
@pytest.mark.slow
def test_cba_trains_on_it_and_the_classifier_loads(base, backbone, colours):
    result = train(*base, *backbone, config_dir=PLUGINS)
    assert any(row.get("cba/gradient_inner_product") for row in result.curves)
    classifier = load_classifier(result.folder, trust=["probes.PlainNet"])
    assert confusion_of(classifier, colours) == result.diagnostics["confusion_matrix"]


def test_a_frozen_backbone_keeps_its_weights_and_statistics(tiny):
    learner, data = assembled(*tiny, "method=clser_cba", "backbone.frozen=true")
    backbone, head = copied_state(learner.model.backbone), learner.model.head.weight.clone()
    fit(learner.train(), data.stream)
    assert_same_state(learner.model.backbone, backbone)
    assert not torch.equal(learner.model.head.weight, head)


def test_pretrained_weights_bring_their_normalisation_and_load_without_the_hub(base, monkeypatch):
    loads = []
    monkeypatch.setattr(_builder, "load_pretrained", lambda model, **_: loads.append(model))
    timm = ("backbone=timm", "backbone.name=test_vit.r160_in1k", "backbone.pretrained=true")
    classifier = load_classifier(train(*base, *timm, "data.size=16").folder)
    assert len(loads) == 1
    assert classifier.network.mean.flatten().tolist() == [127.5] * 3


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (("backbone=timm", "backbone.name=resnett18"), "not in timm. Did you mean resnet18"),
        (("backbone=timm", "backbone.name=resnet18.typo"), "typo"),
        (("backbone=timm", "backbone.name=test_convnext"), "fails on .* 8 px"),
        (("backbone=timm", "backbone.name=test_resnet", "backbone.pretrained=true"), "be built"),
        (("backbone=custom", "backbone._target_=probes.Unpooled"), r"not \(2, 3, 8, 8\)"),
        ((*OWN, "+backbone.hiden=8"), "Did you mean backbone.hidden"),
    ],
)
def test_unusable_backbones_are_refused(base, backbone, message):
    with pytest.raises(UserError, match=message):
        train(*base, *backbone, config_dir=PLUGINS)


def test_the_tests_reach_neither_the_hub_nor_the_users_copies_of_it():
    assert hub.HF_HUB_OFFLINE
    assert hub.HF_HUB_CACHE.startswith(os.environ["XDG_CACHE_HOME"])


@pytest.mark.parametrize("width", [2, 4, 6])
def test_narrow_strided_projections_train_in_channels_last(width):
    torch.manual_seed(0)
    plain = ResNet(18, width).double()
    fast = to_channels_last(copy.deepcopy(plain).float())
    images = torch.randn(8, 3, 17, 17)
    expected = plain(images.double())
    for _ in range(5):  # The fault that this guards against is a crash of the process.
        features = fast(images.contiguous(memory_format=torch.channels_last))
        features.square().sum().backward()
    torch.testing.assert_close(features.double(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model", ["test_resnet", "test_vit"])
@pytest.mark.slow
def test_weights_from_a_folder_are_part_of_the_run_and_not_needed_after_it(base, model):
    def save(seed):
        torch.manual_seed(seed)
        options = {"img_size": 16} if model == "test_vit" else {}
        network = timm.create_model(model, **options)
        save_for_hf(network, "weights", model_args=options, safe_serialization=True)

    local = ("backbone=timm", "backbone.name=local-dir:weights", "backbone.pretrained=true")
    results = [save(seed) or train(*base, *local, "data.size=16") for seed in (0, 1)]
    assert results[0].weights_sha256 != results[1].weights_sha256
    shutil.rmtree("weights")
    classifier = load_classifier(results[1].folder)
    root = Path(results[1].config["data"]["root"])
    assert confusion_of(classifier, root) == results[1].diagnostics["confusion_matrix"]


def test_a_transformer_sees_every_pixel_when_its_patches_do_not_fit(base):
    result = train(*base, "backbone=timm", "backbone.name=test_vit", "data.size=20")
    assert result.config["backbone"]["input_size"] == 32
    images = torch.rand(1, 3, 20, 20).mul(255).requires_grad_()
    load_classifier(result.folder)(images).square().sum().backward()
    assert images.grad.abs().amax(dim=1).min() > 0
    assert size_in_whole_patches("vit_small_patch14_dinov2", 32) == 42
    assert size_in_whole_patches("resnet18", 33) == 33


def test_last_blocks_joins_their_class_tokens_and_the_mean_patch():
    sizes = {"patch_size": 4, "embed_dim": 8, "num_heads": 2, "depth": 3}
    backbone = TimmBackbone("vit_tiny_patch16_224", False, 8, last_blocks=2, **sizes).eval()
    vit, images, outputs = backbone.network, torch.randn(5, 3, 8, 8), []
    features = backbone(images)
    for block in vit.blocks:
        block.register_forward_hook(lambda _, inputs, tokens: outputs.append(vit.norm(tokens)))
    plain = vit(images)
    expected = torch.cat([outputs[1][:, 0], plain, outputs[2][:, 1:].mean(dim=1)], dim=1)
    torch.testing.assert_close(features, expected)
    with pytest.raises(UserError, match="from 1 to 3"):
        TimmBackbone("vit_tiny_patch16_224", False, 8, last_blocks=4, **sizes)
    with pytest.raises(UserError, match="needs a plain ViT"):
        TimmBackbone("test_resnet", False, 32, last_blocks=1)


def test_a_vit_in_the_layout_of_transformers_loads_into_timm(monkeypatch):
    """The expected features come from the published tensors, by the formulas of a ViT."""
    torch.manual_seed(0)
    width, layer = 8, "encoder.layer.0."
    shapes = {
        "embeddings.patch_embeddings.projection": (width, 3, 4, 4),
        **{f"{layer}attention.attention.{role}": (8, 8) for role in ("query", "key", "value")},
        f"{layer}attention.output.dense": (width, width),
        f"{layer}intermediate.dense": (4 * width, width),
        f"{layer}output.dense": (width, 4 * width),
        **dict.fromkeys((f"{layer}layernorm_before", f"{layer}layernorm_after", "layernorm"), (8,)),
        "pooler.dense": (width, width),
    }
    published = {"embeddings.cls_token": torch.randn(1, 1, width)}
    published["embeddings.position_embeddings"] = torch.randn(1, 5, width)
    for name, shape in shapes.items():
        published |= {
            f"{name}.weight": torch.randn(shape) / 2,
            f"{name}.bias": torch.randn(shape[0]),
        }
    save_file(published, "model.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "model.safetensors")
    sizes = {"patch_size": 4, "embed_dim": width, "num_heads": 1, "depth": 1}
    model = "vit_base_patch16_224.orig_in21k"
    backbone = TimmBackbone(model, True, 8, transformers_weights="lab/vit", **sizes).eval()

    def of(name):
        return published[f"{name}.weight"], published[f"{name}.bias"]

    def norm(tokens, name):
        return F.layer_norm(tokens, (width,), *of(name), eps=1e-6)

    images = torch.randn(1, 3, 8, 8)
    patches = F.conv2d(images, *of("embeddings.patch_embeddings.projection"), stride=4)
    tokens = torch.cat([published["embeddings.cls_token"], patches.flatten(2).mT], dim=1)
    tokens = tokens + published["embeddings.position_embeddings"]
    query, key, value = (
        F.linear(
            norm(tokens, f"{layer}layernorm_before"), *of(f"{layer}attention.attention.{role}")
        )
        for role in ("query", "key", "value")
    )
    attended = (query @ key.mT / width**0.5).softmax(dim=2) @ value
    tokens = tokens + F.linear(attended, *of(f"{layer}attention.output.dense"))
    hidden = F.linear(norm(tokens, f"{layer}layernorm_after"), *of(f"{layer}intermediate.dense"))
    tokens = tokens + F.linear(F.gelu(hidden), *of(f"{layer}output.dense"))
    torch.testing.assert_close(backbone(images), norm(tokens, "layernorm")[:, 0])
