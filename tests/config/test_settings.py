import pytest

from cba_lightning import UserError, compose
from cba_lightning.config.checks import check
from cba_lightning.config.store import GROUPS, options


def checked(*overrides, config_dir=None):
    return check(compose(*overrides, config_dir=config_dir))


@pytest.mark.parametrize(
    ("given", "slots"), [("5k", 5000), ("0.2k", 200), ("5K", 5000), ("5_000", 5000), ("5e3", 5000)]
)
def test_buffer_spellings(given, slots):
    assert checked(f"buffer={given}").buffer == slots


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("buffer=-5", "buffer=-5 is not a number of slots"),
        ("buffer=0.5", "buffer=0.5 is not a number of slots"),
        ("buffer=true", "buffer=True is not a number of slots"),
        ("buffer=0", "buffer=0 leaves er nothing to replay"),
        ("buffer=5,000", "buffer=5,000 lists several values"),
        ("stream.blur=150", "stream.blur=150.0 must be at least 0 and at most 100"),
        ("stream.blur=0.3", "is a percentage, from 1 to 100. Did you mean 30?"),
        ("stream.blur=30 stream.tasks=1", "stream.blur=30 needs other tasks"),
        ("stream.tasks=0", "stream.tasks=0 must be at least 1"),
        ("stream.class_order=random", "stream.class_order=random is not label, seed"),
        ("method=ER", "method=ER is not an option. Did you mean er?"),
        ("method=der++", "Did you mean der?"),
        ("method=DER++-CBA", "Did you mean der_cba?"),
        ("method=er-cba", "Did you mean er_cba?"),
        ("method=xyz", "Choose from bic, clser"),
        ("data=CIFAR100", "Did you mean cifar100?"),
        ("data=cifar-10", "Did you mean cifar10?"),
        ("+bufer=5", "bufer is not a setting. Did you mean buffer?"),
        ("bufer=5", "Did you mean buffer?"),
        ("methd=er", "Did you mean method?"),
        ("+methd=er", "Did you mean method?"),
        ("+cba.widht=3", "Did you mean cba.width?"),
        ("+method.tau=1", "method.tau is not a setting"),
        ("method.tau=1", "It belongs to another choice of method"),
        ("lr=0.1", "Did you mean cba.lr or optimizer.lr?"),
        ("seed=abc", "seed: Value 'abc'"),
        ("seed=-1", "seed=-1 must be at least 0"),
        ("seed", "seed cannot be read as name=value"),
        ("optimizer.lr=nan", "optimizer.lr=nan must be a finite number"),
        ("method=der method.logit_weight=-1", "method.logit_weight=-1.0 must be at least 0"),
        ("backbone.width=0", "backbone.width=0 must be at least 1"),
        ("backbone=timm", "backbone.name has no default"),
        ("backbone=custom", "backbone._target_ has no default"),
        ("backbone=custom backbone._target_=nowhere.Net", "nowhere.Net cannot be imported"),
        ("precision=fp16", "precision=fp16 is not an option"),
        ("device=gpu", "device=gpu is not one of"),
        ("wandb.mode=off", "wandb.mode="),
        ("data=folder", "data=folder needs data.root"),
        ("data.size=64", "data.size is for data=folder"),
        ("data.validation=10", "data.validation=10.0 must be at least 0 and below 1"),
        ("eval.readouts=[lda]", "eval.readouts: lda is not a readout"),
        ("eval.readouts=average", "eval.readouts"),
        ("eval.predict=nearest_mean+discriminant", "names two classifiers"),
        ("eval.predict=average+blocks", "Add +discriminant or +nearest_mean"),
        ("eval.predict=root", "Add +discriminant or +nearest_mean"),
        ("backbone=convnet eval.predict=blocks+discriminant", "backbone=convnet, leave out blocks"),
        ("method=sgd eval.predict=average", "need a buffer, and sgd has none"),
        ("method=sgd cba.enabled=true", "does not suit sgd: the outer step draws from a reservoir"),
        ("method=icarl cba.enabled=true", "does not suit icarl"),
        ("method=lucir cba.enabled=true", "needs a linear head"),
        ("cba=true", "cba"),
        ("data.root=${nothing}", "data.root"),
    ],
)
def test_bad_settings_are_named_in_a_line_or_two(overrides, message):
    with pytest.raises(UserError) as refusal:
        checked(*overrides.split())
    assert message in str(refusal.value)
    assert len(str(refusal.value).splitlines()) <= 2


@pytest.mark.parametrize(
    "path",
    ["my photos", "~/Fotos/café", "archive (2)", "Ann's [new] #1", r"C:\Users\José", "2024", "a=b"],
)
def test_paths_need_no_quotes_for_hydra(path):
    assert checked(f"data.root={path}").data.root == path


@pytest.mark.parametrize("base", ["er", "der", "rar", "clser"])
def test_a_cba_method_is_its_baseline_with_the_switch_on(base):
    assert checked(f"method={base}_cba") == checked(f"method={base}", "cba.enabled=true")
    assert not checked(f"method={base}").cba.enabled


@pytest.mark.parametrize("group", GROUPS)
def test_every_shipped_file_loads(group):
    needs = {
        "folder": ["data.root=photos"],
        "timm": ["backbone.name=resnet18"],
        "custom": ["backbone._target_=torch.nn.Flatten"],
    }
    configs = [checked(f"{group}={name}", *needs.get(name, [])) for name in options(group)]
    assert len(set(map(repr, configs))) == len(configs) > 1


def test_datasets_bring_the_papers_settings():
    for name, tasks, rate in [
        ("cifar10", 5, 0.001),
        ("cifar100", 10, 0.01),
        ("tinyimagenet", 10, 0.01),
    ]:
        config = checked(f"data={name}")
        assert (config.stream.tasks, config.cba.lr) == (tasks, rate)
    assert checked("data=digits").backbone["name"] == "convnet"
    assert checked("data=digits", "backbone=resnet18").backbone["name"] == "resnet18"


OWN_METHOD = "defaults: [der, _self_]\nname: mine # à moi\nlogit_weight: 0.4\n"
OVERLAY = "# @package _global_\ndefaults: [der@method, _self_]\nmethod:\n  logit_weight: 0.4\n"


def own_file(tmp_path, raw, name="method/mine.yaml"):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_bytes(raw)


@pytest.mark.parametrize(
    "raw",
    [
        OWN_METHOD.encode(),
        OWN_METHOD.replace("\n", "\r\n").encode("utf-8-sig"),
        OVERLAY.replace("\n", "\r\n").encode(),
    ],
)
def test_own_yaml_saved_on_windows_works(tmp_path, raw):
    own_file(tmp_path, raw)
    assert checked("method=mine", config_dir=tmp_path).method["logit_weight"] == 0.4


@pytest.mark.parametrize(
    ("group", "raw", "cause"),
    [
        ("method", OWN_METHOD.encode("utf-16"), "not UTF-8"),
        ("method", OWN_METHOD.encode("cp1252"), "not UTF-8"),
        ("method", OVERLAY.encode("utf-8-sig"), "byte-order mark"),
        ("experiment", "# @package _global_\nseed: 3\n".encode("utf-8-sig"), "byte-order mark"),
        ("experiment", b"# @package _global_\nbufer: 3\n", "Did you mean buffer"),
        ("method", OWN_METHOD.replace("logit_w", "logitw").encode(), "mean method.logit_weight"),
        ("method", OWN_METHOD.replace("0.4", "0,4").encode(), "method.logit_weight"),
        ("method", OWN_METHOD.replace("0.4", "-4").encode(), "must be at least 0"),
        ("method", OWN_METHOD.replace("[der", "[derr").encode(), "Did you mean der"),
        ("method", OVERLAY.replace("  logit", "\tlogit").encode(), "not valid YAML"),
        ("method", OWN_METHOD.encode() + b"name: again\n", "duplicate key"),
        ("method", b"", "needs a _target_"),
        ("method", b"_target_: torch.nn.Identity\n", "not a subclass of cba_lightning.Method"),
    ],
)
def test_own_yaml_with_a_fault_is_refused_by_name(tmp_path, group, raw, cause):
    own_file(tmp_path, raw, f"{group}/mine.yaml")
    with pytest.raises(UserError, match=cause) as refusal:
        compose(f"{group}=mine", config_dir=tmp_path)
    assert "mine.yaml" in str(refusal.value)
    assert len(str(refusal.value).splitlines()) <= 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("er.yaml", "hidden by the built-in"),
        ("mine.yml", "must be named mine.yaml"),
        ("mine.yaml.txt", "must be named mine.yaml"),
    ],
)
def test_own_yaml_that_hydra_would_miss(tmp_path, name, message):
    own_file(tmp_path, OWN_METHOD.encode(), f"method/{name}")
    with pytest.raises(UserError, match=message):
        compose(f"method={name.partition('.')[0]}", config_dir=tmp_path)
