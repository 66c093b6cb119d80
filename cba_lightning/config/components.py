"""The settings of each built-in method, backbone and optimiser: its constructor's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from omegaconf import MISSING

from cba_lightning import traits
from cba_lightning.config.fields import setting
from cba_lightning.traits import Traits


@dataclass
class Method:
    """`traits` repeats the class's own, which cannot be read without importing torch."""

    traits: ClassVar[Traits] = Traits()
    name: str = MISSING
    _target_: str = MISSING


@dataclass
class ER(Method):
    _target_: str = "cba_lightning.methods.er.ER"


@dataclass
class DER(Method):
    _target_: str = "cba_lightning.methods.der.DER"
    logit_weight: float = setting(0.2, "weight of the MSE on stored logits", least=0)
    label_weight: float = setting(0.5, "weight of the cross-entropy on replayed labels", least=0)


@dataclass
class RAR(DER):
    _target_: str = "cba_lightning.methods.rar.RAR"
    operations: int = setting(1, "RandAugment operations per image", least=0)
    magnitude: int = setting(14, "their strength, out of 30", least=0, most=30)


@dataclass
class CLSER(Method):
    _target_: str = "cba_lightning.methods.clser.CLSER"
    consistency_weight: float = setting(0.1, "weight of the MSE on teacher logits", least=0)
    plastic_probability: float = setting(0.9, "chance that a step updates it", least=0, most=1)
    stable_probability: float = setting(0.7, "chance that a step updates it", least=0, most=1)
    decay: float = setting(0.999, "decay of both averages", least=0, most=1)
    predict: str = setting("working", "the network that is scored", choices=("working", "stable"))


@dataclass
class ERACE(Method):
    _target_: str = "cba_lightning.methods.er_ace.ERACE"


@dataclass
class ERLAS(Method):
    _target_: str = "cba_lightning.methods.er_las.ERLAS"
    tau: float = setting(1.0, "weight of the log class counts", least=0)


@dataclass
class SSIL(Method):
    traits: ClassVar[Traits] = traits.CLASS_EXEMPLARS
    _target_: str = "cba_lightning.methods.ssil.SSIL"
    temperature: float = setting(2.0, "of the distillation", above=0)


@dataclass
class ICaRL(Method):
    traits: ClassVar[Traits] = traits.CLASS_EXEMPLARS
    _target_: str = "cba_lightning.methods.icarl.ICaRL"


@dataclass
class LUCIR(Method):
    traits: ClassVar[Traits] = traits.COSINE_EXEMPLARS
    _target_: str = "cba_lightning.methods.lucir.LUCIR"
    feature_weight: float = setting(5.0, "of the feature distillation, times sqrt(t)", least=0)
    margin: float = setting(0.5, "between an old class's cosine and its rivals'", least=0)
    rivals: int = setting(2, "highest cosines outside the old classes", least=1)
    tuning_epochs: int = setting(20, "on the buffer, at each task's end", least=0)
    tuning_lr: float = setting(0.01, "a tenth of it for the second half", above=0)


@dataclass
class BiC(Method):
    traits: ClassVar[Traits] = traits.TASK_EXEMPLARS
    _target_: str = "cba_lightning.methods.bic.BiC"
    temperature: float = setting(2.0, "of the distillation", above=0)
    held_out: float = setting(0.1, "share of the buffer that fits the correction", above=0, below=1)
    correction_epochs: int = setting(250, "on the held-out images", least=0)
    correction_lr: float = setting(0.001, "the correction's Adam rate", above=0)


@dataclass
class SGD(Method):
    traits: ClassVar[Traits] = traits.NO_REPLAY
    _target_: str = "cba_lightning.methods.bounds.SGD"


@dataclass
class Joint(Method):
    traits: ClassVar[Traits] = traits.JOINT
    _target_: str = "cba_lightning.methods.bounds.Joint"


@dataclass
class Backbone:
    name: str = MISSING
    _target_: str = MISSING
    frozen: bool = setting(False, "train the head alone, with the backbone in eval mode")


@dataclass
class ResNet(Backbone):
    _target_: str = "cba_lightning.models.resnet.ResNet"
    depth: int = setting(18, "layers", choices=(18, 34, 50))
    width: int = setting(64, "channels of the first stage", least=1)


@dataclass
class ConvNet(Backbone):
    _target_: str = "cba_lightning.models.convnet.ConvNet"
    width: int = setting(16, "channels of the first layer", least=1)


@dataclass
class Timm(Backbone):
    _target_: str = "cba_lightning.models.timm_backbone.TimmBackbone"
    model: str = "${.name}"
    pretrained: bool = setting(False, "start from published weights, with their normalisation")


@dataclass
class PlainSGD:
    name: str = "sgd"
    _target_: str = "torch.optim.SGD"
    lr: float = setting(0.03, "learning rate", above=0)
    momentum: float = setting(0.0, "momentum", least=0, below=1)
    weight_decay: float = setting(0.0, "weight decay", least=0)


@dataclass
class AdamW:
    name: str = "adamw"
    _target_: str = "torch.optim.AdamW"
    lr: float = setting(0.001, "learning rate", above=0)
    weight_decay: float = setting(0.01, "decoupled weight decay", least=0)
    fused: bool = setting(True, "update all weights in one kernel")


@dataclass
class Muon:
    name: str = "muon"
    _target_: str = "cba_lightning.muon.Muon"
    lr: float = setting(0.02, "learning rate", above=0)
    momentum: float = setting(0.9, "Nesterov momentum of the filters", least=0, below=1)
    ns_steps: int = setting(5, "Newton-Schulz steps", least=1, below=100)
    adamw_lr: float = setting(0.001, "AdamW's rate, for all but the convolution filters", above=0)
    weight_decay: float = setting(0.0, "decoupled weight decay", least=0)


METHODS: list[type[Method]] = [
    ER,
    DER,
    RAR,
    CLSER,
    ERACE,
    ERLAS,
    SSIL,
    ICaRL,
    LUCIR,
    BiC,
    SGD,
    Joint,
]
COMPONENTS: dict[str, Sequence[type]] = {
    "method": METHODS,
    "backbone": [ResNet, ConvNet, Timm],
    "optimizer": [PlainSGD, AdamW, Muon],
}
SCHEMAS = [schema for schemas in COMPONENTS.values() for schema in schemas]
