"""The report's tables, words and figures."""

import base64
import csv
import io
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix
from written_runs import judged, make_evidence, train_line, write_run

from decab_jax import report
from decab_jax.config import load_config
from decab_jax.config.papers import TABLES
from decab_jax.data.dataset import OOD
from decab_jax.evaluation.evidence import Evidence, worth_labelling
from decab_jax.reporting import log_figures, paper_figures, score_figures, tables
from decab_jax.reporting.canvas import Classes
from decab_jax.reporting.findings import findings
from decab_jax.reporting.groups import group_runs
from decab_jax.reporting.protocol import judge
from decab_jax.reporting.runs import find_runs
from decab_jax.run import train

SAVED = Path(__file__).parent / "format_1"
LAPTOP = "cifar10_cpu", "method=decab"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def compared(folder):
    table = tables.comparison(group_runs(find_runs([folder])))
    return [dict(zip(table.columns, map(str, row), strict=True)) for row in table.rows]


def test_seeds_are_averaged_and_other_settings_are_not(tmp_path):
    for seed, score in enumerate((70.0, 72.0, 77.0)):
        write_run(tmp_path / f"a{seed}", *LAPTOP, f"seed={seed}", f"log_every={seed + 1}", score=score)
    shutil.copytree(tmp_path / "a0", tmp_path / "a0-copy")
    write_run(tmp_path / "b", *LAPTOP, "decab.cat=false", score=60.0)
    write_run(tmp_path / "c", *LAPTOP, "method=lla", score=40.0)
    assert {(x["Method"], x["Setting"], x["Seeds"], x["Balanced accuracy"]) for x in compared(tmp_path)} == {
        ("decab", "decab.cat=True", "3", "73.0 ± 3.6"),
        ("decab", "decab.cat=False", "1", "60.0"),
        ("fixmatch+lla", "", "1", "40.0"),
    }


def test_runs_are_grouped_by_their_images_and_not_by_where_those_lie(tmp_path):
    write_run(tmp_path / "a", *LAPTOP, "seed=1", "data.train=here.npz", data_fingerprint="one")
    write_run(tmp_path / "b", *LAPTOP, "seed=2", "data.train=there.npz", data_fingerprint="one")
    write_run(tmp_path / "c", *LAPTOP, "seed=3", "data.train=here.npz", data_fingerprint="edited")
    write_run(tmp_path / "d", *LAPTOP, "data.seed=4", "data.train=here.npz", data_fingerprint="resplit")
    assert [(row["Setting"], row["Seeds"]) for row in compared(tmp_path)] == [
        ("edition=1", "3"),
        ("edition=2", "1"),
    ]


def test_no_two_settings_share_a_row_or_a_label(tmp_path):
    changes = [
        ("data.mean=(0.1,0.1,0.1)", "seed=1"),
        ("data.ood_share=0", "decab.cat=false"),
        ("data.seed=3",),
        (),
    ]
    for number, fields in enumerate(changes):
        write_run(tmp_path / str(number), *LAPTOP, *fields)
    write_run(tmp_path / "own", *LAPTOP, "seed=2", encoder_fingerprint="abcdef12")
    write_run(tmp_path / "other", *LAPTOP, "data.seed=4", names=["x", "y"])
    rows = compared(tmp_path)
    assert sorted(row["Seeds"] for row in rows) == ["1", "1", "1", "1", "2"]
    assert len({row["Setting"] for row in rows}) == 5
    assert any("ood_share=0" in row["Setting"] and "decab.cat=False" in row["Setting"] for row in rows)


def test_an_own_encoder_is_not_the_papers(tmp_path):
    (run,) = find_runs([write_run(tmp_path / "run", encoder_fingerprint="abc")])
    assert judge(run)[:2] == (("other settings",), None)


def test_a_new_generation_is_not_a_collapse(tmp_path):
    log = [train_line(1000, [9] * 10), train_line(2010, [0] * 10, acceptance=0.0)]
    folder = write_run(tmp_path / "run", "cifar10_tin", "method=crest", "steps=4000", log=log, finished=False)
    assert findings(*find_runs([folder]), None) == []


@pytest.mark.parametrize("name", ["config.json", "results.json", "metrics.jsonl"])
def test_a_damaged_file_is_named(tmp_path, name):
    (write_run(tmp_path / "run") / name).write_text('{"format_version": 1}\n')
    with pytest.raises(SystemExit, match=name):
        report.main([str(tmp_path / "run"), "--output", str(tmp_path / "r.html")])


def test_an_unfinished_run_stands_apart_with_its_latest_scores(tmp_path):
    write_run(tmp_path / "a", "cifar10_tin", "seed=1")
    log = [{"step": 500, "split": "validation", "balanced_accuracy": 33.0}, train_line(600, [1] * 10)]
    with (write_run(tmp_path / "b", log=log, finished=False) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 700, "spl')
    done, running = compared(tmp_path)
    assert (done["Balanced accuracy"], running["Balanced accuracy"]) == ("50.0", "33.0")
    assert (done["Published (not ours)"][:5], running["Published (not ours)"]) == ("75.41", "")
    assert running["Notes"] == "unfinished: seed 7, step 600; validation scores at step 500"


@pytest.mark.parametrize(
    ("arguments", "published", "marks"),
    [
        (["cifar10_tin"], 75.41, ()),
        (["cifar10_lsun", "seed=3", "method=daso", "log_every=7"], 71.94, ()),
        (["cifar10_tin", "decab.ssr=false", "decab.ppr=false"], 73.9, ()),
        (["cifar10_lla"], 84.8, ()),
        (["cifar10_lla", "data.unlabeled_imbalance=100"], 84.8, ()),
        (["cifar10_lla", "data.unlabeled_imbalance=1", "method=remixmatch+lla"], 90.4, ()),
        (["cifar10_tin", "method=simpro"], None, ()),
        (["cifar10_tin", "steps=25000"], None, ("shorter schedule",)),
        (["cifar10_tin", "data.ood=tiny.npz"], None, ("stand-in data",)),
        (
            ["cifar10_tin", f"data.archives.decab_imagenet_resize.checksum=md5:{'0' * 32}"],
            None,
            ("stand-in data",),
        ),
        (["cifar10_tin", "data.ood="], None, ("other settings",)),
        (["cifar10_tin", "ema_decay=0.999"], None, ("other settings",)),
        (["cifar100_pod"], None, ("other settings",)),
        ([*LAPTOP, "data.train=a.npz"], None, ("shorter schedule", "stand-in data", "other settings")),
        (["demo"], None, ()),
    ],
)
def test_a_published_figure_needs_the_papers_protocol(tmp_path, arguments, published, marks):
    (run,) = find_runs([write_run(tmp_path / "run", *arguments)])
    assert judge(run)[:2] == (marks, published)


def test_published_figures_follow_the_papers_groups():
    """DeCAB's head, medium and tail scores, weighted by their numbers of classes, give its means."""
    cells = {
        cell.config: cell.published for x in TABLES.values() for cell in x.cells if cell[1:3] == ("decab", ())
    }
    assert cells["cifar10_tin"] == pytest.approx(
        np.average([94.10, 74.03, 62.42], weights=[3, 3, 4]), abs=0.01
    )
    assert cells["cifar100_lsun"] == pytest.approx(
        np.average([68.23, 38.46, 9.4], weights=[30, 35, 35]), abs=0.01
    )


RIGHT = judged(range(10), range(10))


@pytest.mark.parametrize(
    ("last", "held_out", "said"),
    [
        (train_line(900, [9] * 10), RIGHT, None),
        (
            train_line(900, [1] * 10, acceptance=2.0),
            RIGHT,
            "collapsed: 2.0% of the pool is accepted, and 50.0%",
        ),
        (train_line(900, [1, 1, 999, *[1] * 7]), RIGHT, "collapsed onto one class: class 2 gets 99%"),
        (train_line(900, [*[9] * 9, 0]), RIGHT, "accepted lately for: class 9"),
        (train_line(900, [9] * 10, ood_accepted=80.0), RIGHT, "80% of the known outliers"),
        (train_line(900, [9] * 10), judged(range(10), [*range(9), 0]), "Never predicted: class 9."),
    ],
)
def test_trouble_is_put_in_words(tmp_path, last, held_out, said):
    log = [train_line(100, [9] * 10), last]
    (run,) = find_runs([write_run(tmp_path / "run", log=log, evidence=make_evidence(held_out))])
    assert [said in finding for finding in findings(run, run.evidence)] == ([True] if said else [])


def test_the_figures_count_what_they_say(tmp_path):
    rng = np.random.default_rng(0)
    truth, predicted = rng.integers(0, 10, (2, 300))
    pool = judged([OOD, OOD, OOD, OOD, 3], [3, 3, 3, 8, 3], [0.99, 0.96, 0.95, 1.0, 1.0])
    evidence = make_evidence(judged(truth, predicted), pool)
    line = train_line(9, [1] * 10, lla_prior=[0.55, *[0.05] * 9])
    groups = group_runs(find_runs([write_run(tmp_path / "run", log=[line], evidence=evidence)]))
    classes = Classes(list("abcdefghij"), range(10))  # The last class is the head.

    bars = paper_figures.confident_outliers(groups, classes).figure.axes[0]
    assert [bar.get_height() for bar in bars.patches] == [0, 1, 0, 0, 0, 0, 2, 0, 0, 0]
    assert [label.get_text() for label in bars.get_xticklabels()] == list("jihgfedcba")
    shown = paper_figures.confusion(groups, classes).figure.axes[0].images[0].get_array()
    np.testing.assert_allclose(shown[::-1, ::-1], 100 * confusion_matrix(truth, predicted, normalize="true"))
    lines = {x.get_label(): x.get_ydata() for x in log_figures.priors(groups, classes).figure.axes[0].lines}
    np.testing.assert_allclose(lines["softmax(λ)"], [*[5] * 9, 55])


def test_the_calibration_error_is_the_mean_gap():
    curve = score_figures.reliability(np.repeat([0.9, 0.6], 10), np.r_[np.arange(10) < 5, np.arange(10) < 8])
    np.testing.assert_allclose([*curve.confidence, *curve.accuracy, curve.error], [60, 90, 80, 50, 30])


def test_the_images_to_label_are_uncertain_but_no_junk():
    pool = judged(
        [-1] * 6, [0, 0, 0, 1, 1, 1], [0.9, 0.6, 0.3, 0.5, 0.8, 0.4], [0.1, 0.2, 0.9, 0.4, 0.3, 0.8]
    )
    assert worth_labelling(pool, class_counts=[50, 2]).tolist() == [3, 1, 4, 0]
    assert not len(worth_labelling(judged([OOD], [0]), class_counts=[50, 2]))


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", r"\input{x} & 5% $_$", "=1+1", "a|b", "猫", "_hidden", "$\\bad{$"]
    held_out = judged(list(range(7)) * 3, [0] * 21)
    evidence = make_evidence(held_out, classes=7, paths=['"><img src=x>'] * 21)
    write_run(tmp_path / "<b>run", "demo", names=names, log=[train_line(9, [1] * 7)], evidence=evidence)
    report.write_report([tmp_path], tmp_path / "report.html", save=tmp_path / "files")

    page = Page(tmp_path / "report.html")
    assert all(name in page.text for name in (*names, '"><img src=x>', "<b>run"))
    assert "script" not in [tag for tag, _ in page.tags]
    assert all(x[key].startswith("data:") for _, x in page.tags for key in x.keys() & {"src", "href"})
    saved = {suffix: (tmp_path / f"files/recall.{suffix}").read_text() for suffix in ("tex", "md", "csv")}
    assert r"1 & \textbackslash{}input\{x\} \& 5\% \$\_\$ & 50.0 \\" in saved["tex"]
    assert r"| 3 | a\|b | 50.0 |" in saved["md"]
    assert [row[1] for row in csv.reader(io.StringIO(saved["csv"]))][1:] == [*names[:2], "'=1+1", *names[3:]]
    assert Classes(names, [1] * 7).labels[4] == "No. 4"


def test_a_trained_run_gets_every_figure(tmp_path):
    config = load_config(str(SAVED / "config.py"), ["--config.decab.threshold=0"])
    results = train(config, tmp_path / "run")
    evidence = Evidence.from_bytes((tmp_path / "run/evidence.npz").read_bytes())
    shares = paper_figures.confusion_shares([evidence], 7)
    np.testing.assert_allclose(shares.diagonal(), results["per_class"])
    assert np.sum(evidence.pool.truth == OOD) == results["ood_count"]

    report.main(
        [str(tmp_path / "run"), "--output", str(tmp_path / "r.html"), "--save", str(tmp_path / "files")]
    )
    figures = "learning-curves recall-by-size confusion confident-outliers features acceptance precision"
    for name in (*figures.split(), "priors", "calibration", "ood-scores"):
        assert (tmp_path / f"files/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert np.asarray(Image.open(tmp_path / f"files/{name}.png")).std() > 5
    page = Page(tmp_path / "r.html")
    assert all(x in page.text for x in ("confident errors", "likeliest outliers", "labelling next", "views"))
    link = next(x["href"] for _, x in page.tags if x.get("download") == "comparison.csv")
    (row,) = csv.DictReader(io.StringIO(base64.b64decode(link.partition(",")[2]).decode()))
    assert float(row["Balanced accuracy"]) == pytest.approx(results["balanced_accuracy"], abs=0.01)


def test_old_and_stopped_runs_are_reported_from_their_checkpoints_and_left_alone(tmp_path):
    for name in ("run", "stopped"):
        shutil.copytree(SAVED / name, tmp_path / "runs" / name)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "runs").rglob("*")}
    report.write_report([tmp_path / "runs"], tmp_path / "r.html")
    text = Page(tmp_path / "r.html").text
    assert "at step 40, with test images" in text
    assert "at step 37, with validation images" in text
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "runs").rglob("*")} == before


def test_a_run_that_has_only_begun_still_gets_a_page(tmp_path):
    write_run(tmp_path / "run", finished=False)
    report.write_report([tmp_path / "run"], tmp_path / "r.html")
    assert "Only its log is shown" in Page(tmp_path / "r.html").text


def test_bad_arguments_are_refused(tmp_path):
    results = write_run(tmp_path / "run") / "results.json"
    for arguments, cause in (
        ([tmp_path / "missing"], "neither a run folder"),
        ([tmp_path / "run", "--output", results], "an .html file"),
    ):
        with pytest.raises(SystemExit, match=cause):
            report.main(list(map(str, arguments)))
    assert json.loads(results.read_text())["step"] == 250_000
