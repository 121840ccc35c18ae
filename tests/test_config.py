import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from scripted import make_task

from decab_jax.config import default_config, load_config
from decab_jax.config.loading import shipped_configs
from decab_jax.config.settings import resolve
from decab_jax.errors import InputError
from decab_jax.experiment import prepare
from decab_jax.main import main
from decab_jax.methods.fixmatch import FixMatch
from decab_jax.training.diagnostics import zero_totals
from decab_jax.training.feeds import put_on_devices
from decab_jax.training.state import init_state
from decab_jax.training.stepper import jit_step


def settings(name, *overrides, classes=10, pool=7443):
    task = make_task((30,) * classes, pool_size=pool, steps=250_000)
    return resolve(load_config(name, [f"--config.{override}" for override in overrides]), task)


def test_lla_brings_its_own_fixmatch_and_weight_decay():
    plain, with_lla = settings("cifar10_lla", "method=fixmatch"), settings("cifar10_lla")
    assert plain.base == FixMatch(threshold=0.95, strong_views=2, passes="weak_apart", labeled_in_pool=True)
    assert (with_lla.base.threshold, with_lla.base.soft_targets, with_lla.base.strong_views) == (0, True, 1)
    assert (plain.optimizer.weight_decay, with_lla.optimizer.weight_decay) == (0.02, 0.04)


@pytest.mark.parametrize(
    ("classes", "pool", "expected"), [(100, 6486, (0.08, 0.1)), (10, 30_000, (0.01, 0.2))]
)
def test_lla_defaults_follow_the_size_of_the_data(classes, pool, expected):
    resolved = settings("cifar10_lla", classes=classes, pool=pool)
    assert (resolved.optimizer.weight_decay, resolved.add_ons[0].delta) == expected


def test_a_flag_beats_the_file_which_beats_the_add_on():
    from_file = settings("cifar10_tin", "method=fixmatch+lla")
    assert (from_file.base.passes, from_file.optimizer.weight_decay, from_file.base.threshold) == (
        "joint",
        0,
        0,
    )
    flagged = settings("cifar10_tin", "method=fixmatch+lla", "fixmatch.passes=weak_apart", "lla.delta=0")
    assert (flagged.base.passes, flagged.add_ons[0].delta) == ("weak_apart", 0)


def test_flags_of_every_type():
    overrides = (
        "decab.cat=false",
        "decab.ssr",
        "data.groups=(2,4,4)",
        "data.ood=",
        "model.width=0.5",
        "seed=3",
    )
    resolved = settings("cifar10_tin", *overrides)
    assert (resolved.base.cat, resolved.base.ssr, resolved.data.groups) == (False, True, (2, 4, 4))
    assert (resolved.data.ood, resolved.model.width, resolved.run.seed) == ("", 0.5, 3)


def test_a_flag_may_be_separated_from_its_value():
    assert load_config("demo", ["--config.steps", "7", "--config.steps", "8"]).steps == 8


def test_the_headline_config_is_decabs_protocol():
    s = settings("cifar100_lsun")
    assert (s.data.train, s.data.ood, s.data.groups) == ("decab_cifar100", "decab_lsun_resize", (30, 35, 35))
    assert (s.run.steps, s.run.labeled_batch, s.run.unlabeled_batch, s.run.ema_decay) == (250_000, 16, 32, 0)
    assert (s.model.depth, s.model.width, s.augment.policy) == (28, 8, "fixmatch")
    assert (s.optimizer.name, s.optimizer.learning_rate, s.optimizer.l2) == ("sgd", 0.03, 1e-4)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    @functools.cache
    def make(classes, per_class):
        path, labels = (
            tmp_path_factory.mktemp("stand_in") / "images.npz",
            np.arange(classes).repeat(per_class),
        )
        np.savez(path, image=np.zeros((len(labels), 4, 4, 3), np.uint8), label=labels)
        return str(path)

    return make


@pytest.mark.parametrize("name", sorted(set(shipped_configs()) - {"demo", "photos"}))
def test_every_shipped_config_makes_its_papers_split_and_traces(stand_in, name):
    # The stand-in's classes and images in each, then the labelled and unlabelled images taken from it.
    shape, expected = {
        "cifar10": ((10, 5000), (3720, 7443)),
        "cifar100": ((100, 500), (3218, 6486)),
        "stl10": ((10, 500), (1835, 0)),
        "imagenet127": ((127, 50), (635, 5715)),
    }[name.replace("fast", "cifar10").partition("_")[0]]
    config, source = load_config(name), stand_in(*shape)
    config.data.update(unlabeled=config.data.unlabeled and stand_in(1, 300), image_size=0)
    config.data.update(train=source, test=source, ood=config.data.ood and stand_in(10, 1000))
    experiment = prepare(config, jax.devices("cpu"))
    learner, dataset, counts = experiment.learner, experiment.dataset, experiment.dataset.counts()
    assert (len(dataset.split.labeled), len(dataset.split.unlabeled)) == expected
    assert sum(counts["unlabeled_counts"]) - expected[1] == (300 if name.startswith("stl10") else 0)
    assert counts["ood_count"] == (10_000 if config.data.ood else 0)
    assert experiment.settings.run.labeled_batch % 8 == experiment.settings.run.unlabeled_batch % 8 == 0

    state = jax.eval_shape(functools.partial(init_state, learner), np.uint32(0), dataset.labels)
    arguments = state, zero_totals(learner.predictor.method), put_on_devices(dataset, experiment.mesh)
    after, _ = jit_step(learner, experiment.mesh, learner.predictor.method.timeline.stage(0)).eval_shape(
        *arguments
    )
    layout = functools.partial(jax.tree.map, lambda leaf: (leaf.shape, leaf.dtype))
    assert layout(after) == layout(state)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("stepz=3", 'unknown config field stepz. Did you mean "steps"'),
        ("data.trian=x.npz", "data.trian"),
        ("nothing.here=1", "nothing.here"),
        ("steps=many", "steps"),
        ("steps=0", "steps must be"),
        ("steps=999999999", "steps must be at most"),
        ("method=fixmtach", "method 'fixmtach' is unknown"),
        ("method=decab+lal", "method 'decab+lal' is unknown"),
        ("method=decab+la+la", "repeats"),
        ("method=supervised+lla", "makes none"),
        ("method=decab+la+lla", "twice"),
        ("labeled_batch=30", "labeled_batch must be a multiple of the number of devices (4)"),
        ("unlabeled_batch=6", "unlabeled_batch must be a multiple"),
        ("data.labeled_head=500", "data.labeled_head"),
        ("data.validation_per_class=500", "data.validation_per_class"),
        ("data.unlabeled_imbalance=0.01", "data.unlabeled_reversed"),
        ("data.labeled_head=0", "data.labeled_imbalance must be 1"),
        ("data.groups=(3,3,4)", "data.groups"),
        ("data.train=", "data.train must be"),
        ("data.test=missing.npz", "data.test (missing.npz)"),
        ("data.archives.decab_cifar10.checksum=abc", "data.archives.decab_cifar10.checksum"),
        ("model.depth=27", "model.depth"),
        ("optimizer.name=lion", "optimizer.name"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate"),
        ("decab.temperature=0", "decab.temperature"),
        ("decab.warmup=500", "decab.warmup"),
        ("lla.profile=cubic", "lla.profile"),
        ("precision=float16", "precision"),
    ],
)
def test_a_bad_field_is_refused_in_one_line_before_anything_is_written(tmp_path, override, named):
    with pytest.raises(SystemExit) as refusal:
        main(["--config", "demo", "--workdir", str(tmp_path / "run"), f"--config.{override}"])
    assert named in refusal.value.code
    assert "\n" not in refusal.value.code
    assert not (tmp_path / "run").exists()


def test_a_pool_is_required_only_by_methods_that_use_one(tiny_config):
    no_pool = {"data.unlabeled_head": 0, "data.ood": ""}
    assert prepare(tiny_config("supervised", no_pool)).dataset.counts()["unlabeled_counts"] == [0, 0, 0, 0]
    with pytest.raises(InputError, match=r"data\.unlabeled"):
        prepare(tiny_config("fixmatch", no_pool))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("config = default_config(); config.data.sede = 1; return config", "sede"),
        ("config = default_config(); config.model.update(widht=1); return config", "widht"),
        ("config = default_config(); config.steps = 'many'; return config", "steps"),
        ("return ConfigDict({'optimizer': {'rate': 1}})", "rate"),
        ("default_config()", "get_config"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, body, named):
    imports = "from ml_collections import ConfigDict\nfrom decab_jax.config import default_config\n"
    (tmp_path / "mine.py").write_text(f"{imports}def get_config():\n    {body}\n")
    with pytest.raises(InputError, match=named):
        load_config(str(tmp_path / "mine.py"))


def test_an_unknown_config_lists_the_shipped_ones():
    with pytest.raises(InputError, match="cifar100_lsun"):
        load_config("cifar1000")


def test_configs_do_not_share_state():
    default_config().data.archives.decab_cifar10.url = "http://127.0.0.1/"
    assert "toronto" in default_config().data.archives.decab_cifar10.url


def test_every_field_is_documented():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    fields = []
    for name, value in default_config().to_dict().items():
        fields += [f"{name}.{field}" for field in value] if isinstance(value, dict) else [name]
    assert [field for field in fields if f"`{field}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cifar100_lsun", (15_625, 256, 512, 0, 0.48, 0)),
        ("cifar10_lla", (15_625, 1024, 1024, 0.98412, 0.008, 0.08)),
    ],
)
def test_a_larger_batch_keeps_the_images_seen_and_scales_the_rate(name, expected):
    settings = resolve(load_config(name, ["--config.batch_scale=16"]))
    run, optimizer = settings.run, settings.optimizer
    found = (run.steps, run.labeled_batch, run.unlabeled_batch, run.ema_decay, optimizer.learning_rate)
    assert (*found, optimizer.weight_decay) == pytest.approx(expected, rel=1e-5)
    assert optimizer.warmup == 0.05
