"""CSVs of paths and labels, as spreadsheets save them."""

import os

import pytest
from PIL import Image

from decab_jax.data.dataset import UNKNOWN, load_dataset
from decab_jax.data.inputs import open_images
from decab_jax.data.spec import DataSpec
from decab_jax.data.stored import in_memory
from decab_jax.errors import InputError

FILES = {"a.png": 1, "sub/e\u0301, b.png": 2, "=c.png": 3, os.fsdecode(b"\xe9.png"): 4}


@pytest.fixture
def table(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, level in FILES.items():
        Image.new("L", (2, 2), level).save(tmp_path / name)

    def write(text, name="list.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return write


def load(path, **fields):
    return load_dataset(DataSpec(train=path, seed=None, **fields))


@pytest.mark.parametrize(
    "text",
    [
        'path,label\na.png,2\n"sub/é, b.png",10\n=c.png,\n',
        "\ufeff Path ;LABEL;\r\na.png; 2 ;\r\nsub\\é, b.png;10;\r\n=c.png;-1;\r\n;;\r\n;;\r\n",
        "class\tfile name\r2\ta.png\r10\tsub/é, b.png\r−1\t./=c.png",
        "sep=;\nMy photos\n\npath;label\na.png;2\npath;label\nsub/é, b.png;10\n=c.png\n",
        ',path,label\n0,a.png,2.0\n1,"sub/é, b.png",10.0\n2,=c.png,\n',
        "path,label,confidence,ood_score\na.png,2,0.9,0.1\n\"sub/é, b.png\",10,1,0\n'=c.png,'-1,0.5,0.5\n",
        "a.png;2\nsub/é, b.png;10\n=c.png;\n",
    ],
    ids=["clean", "Excel", "tabs", "titled and joined", "pandas", "predictions", "no header"],
)
def test_each_spelling_gives_the_same_data(table, text, capsys):
    dataset = load(table(text))
    assert (dataset.class_names, dataset.labels.tolist()) == (("2", "10"), [0, 1])
    assert (dataset.images[:, 0, 0, 0].tolist(), dataset.pool_truth.tolist()) == ([1, 2, 3], [UNKNOWN])
    assert "warning" not in capsys.readouterr().err


def test_only_a_formulas_apostrophe_is_dropped(table):
    assert load(table("path,label\na.png,'+ve\n=c.png,'tis\n")).class_names == ("'tis", "+ve")


def test_missing_files_and_likely_slips_are_reported(table, tmp_path, capsys):
    dataset = load(table(f"path,label\n{tmp_path}/a.png,Rose\ngone.png,rose\n=c.png,rose\n"))
    assert dataset.labels.tolist() == [0, 1]
    said = capsys.readouterr().err
    assert f"{tmp_path}/gone.png: No such file" in said
    assert "separate classes: Rose, rose" in said


def test_unlabelled_rows_are_no_part_of_a_test_set(table):
    test = table("path,label\na.png,\n\\xe9.png,y\n", "test.csv")
    dataset = load(table("path,label\na.png,x\n=c.png,y\n"), test=test)
    assert (in_memory(dataset.test_images)[:, 0, 0, 0].tolist(), dataset.test_labels.tolist()) == ([4], [1])


def test_a_folders_names_can_be_read_back_as_a_csv(table, tmp_path):
    names = open_images(tmp_path, 2, 2).names
    inputs = open_images(table("path\n" + "".join(f'"{name}"\n' for name in names)), 2, 2)
    assert inputs.names == ["=c.png", "a.png", "sub/e\u0301, b.png", r"\xe9.png"]
    assert next(iter(inputs)).images[:, 0, 0, 0].tolist() == [3, 1, 2, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,é\n".encode("cp1252"), 'save it again as "CSV UTF-8"'),
        ("path,label\na.png,x\n".encode("utf-16"), 'save it again as "CSV UTF-8"'),
        ("", "it is empty"),
        ("path,label\n", "lists no images"),
        ("path,species\na.png,x\n", "no column named 'label'"),
        ("bild,art\na.png,x\n", "needs a header .* begins 'bild,art'"),
        ("a.png,640,x\n", "needs a header"),
        ("path,class,category\na.png,x,y\n", "'class' and 'category' could each be the label"),
        ("path,label\na.png,x\nsub/é, b.png,y\n", "line 3 .* more than 2 cells"),
        ('path,label\n"a.png,x\n=c.png,y\n', "line 2 cannot be read"),
        ("path,label\na.png,x\n,y\n", "line 3 .* no path"),
        ("path,label\nphotos/a.png,x\n", "none of its paths exists.* the CSV's own folder"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused(table, text, message):
    with pytest.raises(InputError, match=rf"^data\.train \(.*list\.csv\): .*{message}"):
        load(table(text))
