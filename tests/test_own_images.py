"""From folders to predictions and an export, through the commands."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from photo_sets import COLOURS, SMALL, flags, pictures, save, write_photos
from safetensors.numpy import load_file
from scripted import make_task
from tiny_pretrained import MEAN, write_dinov2

from decab_jax import export, main, predict
from decab_jax.config import load_config
from decab_jax.config.settings import resolve
from decab_jax.errors import InputError

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/photos.md").read_text()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Where the manual's walk-through has been followed, with a tiny encoder."""
    root = write_photos(tmp_path_factory.mktemp("photos"))
    write_dinov2(root / "encoder")
    small = flags(SMALL | {"model.pretrained": "encoder", "data.ood": "junk"})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for line in re.search(r"```sh\n(.*?)```", MANUAL, re.S)[1].splitlines():
            _, _, module, *arguments = shlex.split(line, comments=True)
            sys.modules[module].main(arguments + small * (module == "decab_jax.main"))
    return root


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def predicted(model, images, output, *options):
    predict.main(["--model", str(model), "--images", str(images), "--output", str(output), *options])
    return rows(output)


def train(home, workdir, fields=None):
    places = {"data.train": "labeled", "data.unlabeled": "pile", "model.pretrained": "encoder"}
    given = SMALL | {name: home / place for name, place in places.items()} | (fields or {})
    main.main(["--config", "photos", "--workdir", str(workdir), *flags(given)])
    return json.loads((workdir / "results.json").read_text())


def test_the_walk_through_labels_new_photos(home):
    found = rows(home / "predictions.csv")
    assert list(found[0]) == ["path", "label", "confidence", "ood_score"]
    assert [(row["path"], row["label"]) for row in found] == [
        (f"{name}/{number}.png", name) for name in COLOURS for number in range(3)
    ]
    results = json.loads((home / "run/results.json").read_text())
    assert (results["labeled_counts"], results["per_class"]) == ([12, 6, 2], [100, None, None])
    assert results["ood_auroc"] == 100
    assert json.loads((home / "run/config.json").read_text())["data"]["mean"] == list(MEAN)


def test_junk_scores_higher_than_photos(home, tmp_path):
    scores = [float(row["ood_score"]) for row in predicted(home / "run", home / "junk", tmp_path / "p.csv")]
    assert min(scores) > max(float(row["ood_score"]) for row in rows(home / "predictions.csv"))


def test_an_export_needs_nothing_else_and_predicts_as_the_run_does(home, tmp_path):
    moved = shutil.copytree(home / "classifier", tmp_path / "moved")
    assert predicted(moved, home / "new", tmp_path / "p.csv") == rows(home / "predictions.csv")
    for path in moved.iterdir():
        assert str(home).encode() not in path.read_bytes()
        assert str(ROOT).encode() not in path.read_bytes()


def test_the_manuals_program_runs_without_this_library(home, tmp_path):
    images = np.concatenate([pictures(colour, 2, np.random.default_rng(1)) for colour in COLOURS.values()])
    np.savez(tmp_path / "images.npz", image=images[:5])
    example = next(code for code in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "deserialize" in code)
    script = (
        f"import sys, numpy; sys.modules['decab_jax'] = None; images = numpy.load(sys.argv[1])['image']\n"
        f"{example}\nnumpy.savez(sys.argv[2], labels=labels, **outputs)"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "images.npz", tmp_path / "o.npz"], cwd=home, check=True
    )
    alone = np.load(tmp_path / "o.npz")
    ours = predicted(home / "run", tmp_path / "images.npz", tmp_path / "p.csv", "--probabilities")
    assert [row["path"] for row in ours] == list("01234")
    assert alone["labels"].tolist() == [row["label"] for row in ours]
    for expected, columns in (("probabilities", [f"p_{x}" for x in COLOURS]), ("ood_score", ["ood_score"])):
        table = np.array([[float(row[column]) for column in columns] for row in ours])
        np.testing.assert_allclose(table.squeeze(), alone[expected], atol=1e-5)


def test_the_export_states_its_logit_correction(home, tmp_path):
    train(home, tmp_path / "run", {"method": "supervised+la", "steps": 2})
    export.export(tmp_path / "run", tmp_path / "out")
    card = json.loads((tmp_path / "out/model.json").read_text())
    np.testing.assert_allclose(card["logit_correction"], -np.log([0.6, 0.3, 0.1]), atol=1e-5)


def test_names_never_become_formulas(home, tmp_path):
    risky, safe = ["=1+1", "+a", "-b", "@c", "\td", "\re"], ["a=b", "'q", " =x", 'é,"x"']
    model = shutil.copytree(home / "classifier", tmp_path / "model")
    card = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(card | {"class_names": ["=cmd()", "leaf", "sky"]}))
    for name in risky + safe:
        save(pictures(COLOURS["apple"], 1, np.random.default_rng(0)), tmp_path / "new", name)
    found = predicted(model, tmp_path / "new", tmp_path / "p.csv")
    assert {row["path"] for row in found} == {f"'{x}0.png" for x in risky} | {f"{x}0.png" for x in safe}
    assert {row["label"] for row in found} == {"'=cmd()"}


def test_an_unreadable_image_is_listed_and_keeps_its_row(home, tmp_path, capsys):
    folder = shutil.copytree(home / "new", tmp_path / "new")
    (folder / "leaf/1.png").write_bytes((folder / "leaf/1.png").read_bytes()[:99])
    expected = rows(home / "predictions.csv")
    expected[4] |= {"label": "", "confidence": "", "ood_score": ""}
    assert predicted(home / "run", folder, tmp_path / "p.csv") == expected
    assert "leaf/1.png" in capsys.readouterr().err


def test_many_images_keep_their_order(home, tmp_path):
    rng = np.random.default_rng(2)
    classes = rng.integers(0, 3, 700)
    images = np.concatenate([pictures(list(COLOURS.values())[k], 1, rng) for k in classes])
    np.savez(tmp_path / "many.npz", image=images)
    found = predicted(home / "run", tmp_path / "many.npz", tmp_path / "p.csv")
    assert [row["label"] for row in found] == np.array(list(COLOURS))[classes].tolist()


def test_a_refusal_leaves_earlier_predictions_alone(home, tmp_path):
    (tmp_path / "p.csv").write_text("mine")
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.jpg").write_text("not a photo")
    for model, images, cause in (
        (home / "run", tmp_path / "empty", "empty"),
        (home / "run", tmp_path / "broken.jpg", "none of the images"),
        (home / "run", tmp_path / "p.csv", "would overwrite"),
        (home / "pile", home / "new", "neither an export nor a run"),
    ):
        with pytest.raises(SystemExit, match=cause):
            predicted(model, images, tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.jpg", "empty", "p.csv"]


@pytest.mark.parametrize("output", ["new/sky/0.png", "run/results.json", "folder/"])
def test_predictions_replace_nothing_but_a_table(home, output):
    with pytest.raises(SystemExit, match="--output"):
        predict.main(
            ["--model", str(home / "run"), "--images", str(home / "new"), "--output", f"{home}/{output}"]
        )


def test_an_export_is_no_place_to_train(home):
    with pytest.raises(SystemExit, match="not a run folder"):
        train(home, home / "classifier")


def test_outliers_that_are_none_cannot_be_told_apart(home, tmp_path):
    for colour in COLOURS.values():
        save(pictures(colour, 9, np.random.default_rng(3), (40, 24)), tmp_path / "alike", str(colour))
    fields = {"method": "supervised", "steps": 2, "data.ood": tmp_path / "alike", "data.test": home / "new"}
    assert 20 < train(home, tmp_path / "run", fields)["ood_auroc"] < 80


def test_export_overwrites_nothing_but_itself(home, tmp_path):
    same = shutil.copytree(home / "classifier", tmp_path / "same")
    export.export(home / "run", same)
    assert (same / "weights.safetensors").read_bytes() == (
        home / "classifier/weights.safetensors"
    ).read_bytes()
    (same / "weights.safetensors").write_bytes(b"another model")
    for taken in (same, home / "encoder", home / "run"):
        with pytest.raises(InputError, match="choose a new folder"):
            export.export(home / "run", taken)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("model.json", lambda data: data[:50], "damaged"),
        ("model.json", lambda data: data.replace(b'version": 1', b'version": 2'), "newer decab_jax"),
    ],
)
def test_a_damaged_or_newer_export_is_refused(home, tmp_path, name, change, cause):
    model = shutil.copytree(home / "classifier", tmp_path / "model")
    (model / name).write_bytes(change((model / name).read_bytes()))
    with pytest.raises(SystemExit, match=cause):
        predicted(model, home / "new", tmp_path / "p.csv")


def test_an_unfinished_run_predicts_from_its_checkpoint(home, tmp_path, monkeypatch):
    run = shutil.copytree(home / "run", tmp_path / "run")
    (run / "results.json").unlink()
    (run / "model/weights.safetensors").write_bytes(b"out of date")
    with pytest.raises(SystemExit, match="training command again"):
        predicted(run, home / "new", tmp_path / "p.csv")
    monkeypatch.chdir(home)
    found, expected = predicted(run, home / "new", tmp_path / "p.csv"), rows(home / "predictions.csv")
    for column in ("confidence", "ood_score"):
        np.testing.assert_allclose(*([float(x[column]) for x in y] for y in (found, expected)), atol=1e-5)


def test_other_pretrained_weights_cannot_continue_a_run(home, tmp_path):
    from safetensors.numpy import save_file

    encoder = shutil.copytree(home / "encoder", tmp_path / "moved")
    run = shutil.copytree(home / "run", tmp_path / "run")
    fields = {"model.pretrained": encoder, "data.ood": home / "junk"}
    assert train(home, run, fields)["step"] == SMALL["steps"]
    weights = load_file(encoder / "model.safetensors")
    save_file({name: 2 * array for name, array in weights.items()}, encoder / "model.safetensors")
    with pytest.raises(SystemExit, match="pretrained weights differ"):
        train(home, run, fields)


def test_a_run_with_nothing_to_spare_has_a_model_and_no_scores(home, tmp_path, capsys):
    shutil.copytree(home / "new", tmp_path / "few")
    results = train(home, tmp_path / "run", {"data.train": tmp_path / "few"})
    assert (results["balanced_accuracy"], results["ood_auroc"]) == (None, None)
    assert "no images to score" in capsys.readouterr().out
    found = predicted(tmp_path / "run", home / "labeled", tmp_path / "p.csv")
    assert all(row["path"].startswith(row["label"]) for row in found)


def test_photos_needs_no_pile(home, tmp_path):
    assert train(home, tmp_path / "run", {"data.unlabeled": ""})["accuracy"] == 100


def test_photos_suits_the_device_unless_told():
    def settings(on_cpu, *fields, labels=60):
        return resolve(
            load_config("photos", ["--config.data.train=x", *fields]), make_task([labels, 1]), on_cpu
        )

    assert [settings(cpu, labels=n).model.frozen for cpu in (True, False) for n in (60, 6000)] == [1, 1, 1, 0]
    tuned = settings(True, "--config.model.frozen=false")
    assert (tuned.model.frozen, tuned.optimizer.encoder_rate < 1) == (False, True)
    scratch = settings(True, "--config.model.pretrained=")
    assert (scratch.model.frozen, scratch.optimizer.encoder_rate) == (False, 1)
