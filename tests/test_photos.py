"""Folders of photos as people have them, and the cache of their pixels."""

import io
import os
import shutil
import struct
import subprocess
import sys
import time
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from benchmarks import decoding as benchmark
from decab_jax.data import parallel, photo_cache, stored
from decab_jax.data.dataset import UNKNOWN, load_dataset
from decab_jax.data.inputs import open_images
from decab_jax.data.listing import list_classes
from decab_jax.data.sources import read_source
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError

NOISE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/decab_jax/photos"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    names, decode = [], parallel.decode_file
    monkeypatch.setattr(
        parallel, "decode_file", lambda x, shape: names.append(Path(x).name) or decode(x, shape)
    )
    return names


def write(files):
    """Bytes as they are, and a number as a flat grey image."""
    for name, contents in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, bytes):
            Path(name).write_bytes(contents)
        else:
            Image.new("L", (4, 4), contents).save(name, "BMP")


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def levels(images):
    return stored.in_memory(images)[:, 0, 0, 0].tolist()


def read(source="pile/", size=4):
    return read_source(DataSpec(train="unused/", unlabeled=source, image_size=size), "unlabeled").images


def load(**fields):
    return load_dataset(DataSpec(**{"train": "labeled/", "seed": None} | fields))


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def jpeg_header(width, height):
    whole = encoded(Image.new("RGB", (17, 19)), "JPEG")
    return whole.replace(struct.pack(">HH", 19, 17), struct.pack(">HH", height, width), 1)


def test_clutter_changes_nothing(capsys):
    write({"labeled/ant/1.bmp": 1, "labeled/ant/deep/er/2.JPG": 2, "labeled/bee/no suffix": 3})
    clutter = (
        ".DS_Store",
        "ant/._1.jpg",
        "ant/Thumbs.db",
        "__MACOSX/ant/1.jpg",
        "bee/@eaDir/1.jpg",
        ".git/1.png",
    )
    write({f"labeled/{name}": 99 for name in clutter} | {"labeled/bee/notes.txt": b"BMW and P1"})
    Path("labeled/wasp").mkdir()
    os.mkfifo("labeled/ant/pipe.jpg")
    write({"beside/9.png": 9})
    for name, target in {"ant/up": "..", "ant/deep/out": "../../..", "bee/here": "."}.items():
        Path("labeled", name).symlink_to(target)
    dataset = load()
    assert dataset.class_names == ("ant", "bee")
    assert (levels(dataset.images), dataset.labels.tolist()) == ([1, 2, 3], [0, 0, 1])
    said = capsys.readouterr().err
    assert "1 file of other kinds: bee/notes.txt" in said
    assert "not classes: wasp" in said
    assert "unreadable" not in said


def test_links_are_followed_and_loose_images_go_to_the_pool(capsys):
    write({"labeled/ant/1.png": 1, "elsewhere/2.png": 2, "labeled/3.png": 3, "labeled/unsorted/x/4.png": 4})
    Path("labeled/bee").symlink_to("../elsewhere")
    dataset = load(unlabeled="labeled/unsorted/")
    assert (dataset.class_names, levels(dataset.images)) == (("ant", "bee"), [1, 2, 3, 4])
    assert dataset.pool_truth.tolist() == [UNKNOWN, UNKNOWN]
    assert "no class folder, so unlabelled: 3.png" in capsys.readouterr().err


def test_classes_match_by_name_and_numbers_sort_as_numbers():
    write({f"labeled/{name}/a.png": level for level, name in enumerate(["10", "2", "e\u0301meu", "猫"])})
    write({"test/\u00e9meu/a.png": 50, "test/10/a.png": 51, "pile/2/a.png": 52})
    dataset = load(test="test/", unlabeled="pile/")
    assert dataset.class_names == ("2", "10", "\u00e9meu", "猫")
    assert (levels(dataset.test_images), dataset.test_labels.tolist()) == ([51, 50], [1, 2])
    assert dataset.pool_truth.tolist() == [UNKNOWN]
    assert "Classes with no test image: 2, 猫." in dataset.summary()

    np.savez("numbers.npz", image=np.zeros((3, 4, 4), np.uint8), label=[10, 2, 10])
    assert load(test="numbers.npz").test_labels.tolist() == [1, 0, 1]
    shutil.rmtree("test/\u00e9meu")
    assert load(train="numbers.npz", test="test/").test_labels.tolist() == [1]


def test_numerals_in_an_npz_file_keep_their_alphabetical_order():
    np.savez("text.npz", image=np.zeros((2, 4, 4), np.uint8), label=["2", "10"])
    assert load(train="text.npz", test="text.npz").class_names == ("10", "2")


def test_unreadable_images_are_listed_on_every_run(capsys, monkeypatch):
    whole = encoded(Image.linear_gradient("L"), "JPEG")
    bad = {
        "ant/cut.jpg": (whole[: len(whole) // 2], "truncated"),
        "ant/empty.png": (b"", "empty"),
        "ant/page.jpg": (b"<html>", "damaged, or not JPEG"),
        "ant/drawing.eps": (encoded(Image.new("L", (4, 4)), "EPS"), "not JPEG"),
        "ant/raw.NEF": (encoded(Image.new("L", (4, 4)), "TIFF"), "RAW"),
        "ant/phone": (HEIC.replace(b"ftypheic", b"ftypmif1"), "HEIC"),
        "wasp/IMG_1.HEIC": (HEIC, "HEIC"),
    }
    write({f"labeled/{name}": contents for name, (contents, _) in bad.items()})
    write({"labeled/ant/1.png": 1, os.fsdecode(b"labeled/b\xe9e/\xff.png"): 2, "labeled/ant/shut/3.png": 3})
    Path("labeled/ant/gone.png").symlink_to("nowhere")
    reasons = {name: why for name, (_, why) in bad.items()} | {
        "ant/gone.png": "No such",
        "ant/shut": "denied",
    }

    def scandir(path, real=os.scandir):  # Permissions do not hold for root.
        if str(path).endswith("shut"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    for _ in range(2):
        dataset, said = load(image_size=4), capsys.readouterr().err
        assert (dataset.class_names, levels(dataset.images)) == (("ant", r"b\xe9e"), [1, 2])
        listed = dict(line.strip().split(": ", 1) for line in said.splitlines() if line.startswith("  "))
        assert listed.keys() == {f"labeled/{name}" for name in reasons}
        assert all(why in listed[f"labeled/{name}"] for name, why in reasons.items())
        assert "no readable image: wasp" in said


@pytest.mark.parametrize(
    ("kind", "mode", "value", "options", "shown"),
    [
        ("WEBP", "RGBA", (200, 100, 0, 128), {"lossless": True}, (227, 177, 127)),
        ("AVIF", "RGB", (200, 100, 50), {"quality": 100}, (200, 100, 50)),
        ("TIFF", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255)),
        ("JPEG", "L", 77, {"progressive": True, "icc_profile": b"damaged", "exif": b"Exif\0\0flawed"}, 77),
        ("PPM", "I;16", 0x4040, {}, 64),
        ("PNG", "P", (200, 100, 50), {"transparency": 0}, 255),
        ("GIF", "L", 10, {"save_all": True, "append_images": [Image.new("L", (40, 30), 200)]}, 10),
        ("MPO", "RGB", (10, 10, 10), {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}, 10),
    ],
)
def test_formats_are_read_as_a_viewer_shows_them(kind, mode, value, options, shown):
    write({"pile/misnamed.jpg": encoded(Image.new(mode, (40, 30), value), kind, **options)})
    assert np.abs(stored.in_memory(read()).astype(int) - shown).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_every_exif_orientation_comes_out_upright(kind):
    across = NOISE.transpose(1, 0, 2)
    sensor = [NOISE, NOISE[:, ::-1], NOISE[::-1, ::-1], NOISE[::-1]]
    sensor += [across, np.rot90(NOISE), across[::-1, ::-1], np.rot90(NOISE, -1)]
    for orientation, pixels in enumerate(sensor, 1):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        write({f"pile/{orientation}": encoded(Image.fromarray(pixels), kind, exif=exif, lossless=True)})
    np.testing.assert_array_equal(stored.in_memory(read(size=0)), [NOISE] * 8)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    renamed = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    write({"pile/a.png": encoded(Image.new("RGB", (4, 4), (200, 100, 50)), "PNG", icc_profile=renamed)})
    np.testing.assert_allclose(stored.in_memory(read())[0, 0, 0], (50, 100, 200), atol=2)


def test_a_large_jpeg_is_cropped_about_its_centre_and_predictions_get_the_same_pixels():
    pixels = np.zeros((400, 1200, 3), np.uint8)
    pixels[:200, 300:900], pixels[200:, 300:900] = (200, 40, 40), (40, 40, 200)
    write({"pile/a.jpg": encoded(Image.fromarray(pixels), "JPEG", quality=95)})
    images = stored.in_memory(read(size=16))
    np.testing.assert_allclose(images[0, :7], np.broadcast_to((200, 40, 40), (7, 16, 3)), atol=3)
    np.testing.assert_allclose(images[0, 9:], np.broadcast_to((40, 40, 200), (7, 16, 3)), atol=3)
    np.testing.assert_array_equal(next(iter(open_images("pile", 16, 16))).images, images)


@pytest.mark.parametrize(
    "huge", [png_header(10**4, 10**4), png_header(10**5, 10**5), jpeg_header(20_000, 20_000)]
)
def test_an_oversized_image_is_refused_before_any_is_decoded(huge, decoded, recwarn):
    write({"pile/a.png": 1, "pile/z.jpg": huge})
    for attempt in (read, lambda: open_images("pile", 4, 4)):
        with pytest.raises(InputError, match=r"pile/z.jpg: it is too large.* megapixels"):
            attempt()
    assert not decoded
    assert not recwarn.list


def test_a_phones_108_megapixels_are_not_oversized():
    write({"pile/a.jpg": jpeg_header(12_000, 9000)})
    assert open_images("pile", 4, 4).names == ["a.jpg"]


@pytest.mark.parametrize(
    ("files", "fields", "message"),
    [
        ({}, {"train": ""}, "--config.data.train=FOLDER"),
        (
            {},
            {"train": "labled/"},
            r"data.train \(labled/\): there is no such folder.* did you mean .*labeled\?",
        ),
        (
            {},
            {"unlabeled": "pile"},
            "data.unlabeled .* neither a folder nor a TFDS data set: there is no such",
        ),
        ({}, {"train": "labeled/ant/"}, "no class folders"),
        ({}, {"train": "./labeled/ant/1.png"}, "must be a folder"),
        ({}, {"train": "gs://bucket/photos"}, "only .npz files"),
        ({"list.xlsx": b""}, {"train": "list.xlsx"}, "CSV UTF-8"),
        ({"pile/.DS_Store": b"", "pile/a.txt": b""}, {"train": "pile/"}, "holds no images, only a.txt"),
        ({"set/train/a/1.png": 1, "set/test/a/1.png": 2}, {"train": "set/"}, "splits, not classes"),
    ],
)
def test_a_wrong_source_is_refused_before_any_decoding(files, fields, message, decoded):
    write({"labeled/ant/1.png": 1, "labeled/bee/2.png": 2} | files)
    with pytest.raises(InputError, match=message):
        load(**fields)
    assert not decoded


def test_mixed_sizes_need_an_image_size_until_one_size_is_left():
    write({"pile/a.png": 1, "pile/b.png": encoded(Image.fromarray(NOISE), "PNG")})
    with pytest.raises(InputError, match=r"b.png is 6×4, and another 4×4.*data.image_size"):
        read(size=0)
    Path("pile/a.png").unlink()
    np.testing.assert_array_equal(stored.in_memory(read(size=0)), [NOISE])


def test_a_data_sets_name_wins_over_a_folders(capsys, monkeypatch):
    write({"sklearn_digits/a/1.png": 1, "sklearn_digits/b/2.png": 2, "mnist/3.png": 3, "pile/4.png": 4})
    assert len(load(train="sklearn_digits").class_names) == 7
    assert "write ./sklearn_digits" in capsys.readouterr().err
    assert load(train="./sklearn_digits").class_names == ("a", "b")
    np.savez("stand_in.npz", image=np.full((1, 4, 4), 9, np.uint8))
    stand_in = read_source(DataSpec(train="unused/", ood="stand_in.npz"), "ood")
    monkeypatch.setattr("decab_jax.data.tfds_source.read_tfds", lambda *_: stand_in)
    assert [levels(read(source)) for source in ("mnist", "mnist/", "pile")] == [[9], [3], [4]]


def test_only_new_and_changed_files_are_decoded_again(decoded):
    write({f"pile/{level}.bmp": level for level in range(8)})
    earlier = read()
    assert (levels(read()), len(decoded)) == (list(range(8)), 8)

    decoded.clear()
    before = Path("pile/1.bmp").stat()
    time.sleep(0.02)  # A tick of the file system's clock.
    write({"pile/1.bmp": 11, "pile/8.bmp": 18})
    os.utime("pile/1.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))  # Same size, same date.
    Path("pile/2.bmp").unlink()
    assert (levels(read()), sorted(decoded)) == ([0, 11, 3, 4, 5, 6, 7, 18], ["1.bmp", "8.bmp"])
    assert levels(earlier) == list(range(8))


def test_the_cache_is_private_and_shrinks_under_a_reader(cache, decoded):
    write({f"pile/{level}.bmp": level for level in range(8)})
    earlier = read()
    for level in range(6):
        Path(f"pile/{level}.bmp").unlink()
    assert levels(read()) == levels(read()) == [6, 7]
    assert [path.stat().st_size for path in cache.glob("*/pixels")] == [2 * 4 * 4 * 3]
    assert (levels(earlier), len(decoded)) == (list(range(8)), 8)
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("name", "damage"),
    [("pixels", lambda x: x[:50]), ("pixels", lambda x: x + b"cut off"), ("index.npz", lambda x: x[:50])],
)
def test_what_a_kill_or_damage_leaves_in_the_cache_is_not_used(cache, name, damage):
    write({"pile/1.png": 1, "pile/2.png": 2})
    read()
    (path,) = cache.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    write({"pile/3.png": 3})
    assert levels(read()) == [1, 2, 3]


def test_an_interrupted_decoding_carries_on_where_it_stopped(monkeypatch, decoded):
    def interrupt(path, shape, decode=parallel.decode_file):
        if path.endswith("3.png"):
            raise KeyboardInterrupt
        return decode(path, shape)

    write({f"pile/{level}.png": level for level in range(4)})
    with monkeypatch.context() as patch:
        patch.setattr(parallel, "decode_file", interrupt)
        with pytest.raises(KeyboardInterrupt):
            read()
    decoded.clear()
    assert (levels(read()), decoded) == ([0, 1, 2, 3], ["3.png"])


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_IDLE_SECONDS"])
def test_the_least_recently_used_sources_are_forgotten(cache, monkeypatch, decoded, limit):
    monkeypatch.setattr(photo_cache, limit, 0)
    write({f"{number}/{number}.png": number for number in range(5)})
    for number in (0, 1, 2, 3, 0, 4, 0, 2, 3, 1):
        read(f"{number}/")
        time.sleep(0.02)
    assert decoded == [f"{number}.png" for number in (0, 1, 2, 3, 4, 1)]
    assert len(list(cache.glob("*/pixels"))) == 4


def test_processes_that_start_together_decode_once():
    write({f"pile/{level:03}.png": level for level in range(200)})
    program = (
        "import numpy as np; from decab_jax.data.sources import DataSpec, read_source\n"
        "images = read_source(DataSpec(train='unused/', ood='pile/', image_size=64), 'ood').images\n"
        "assert (images[np.arange(200)] == np.arange(200)[:, None, None, None]).all()"
    )
    started = [subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) for _ in range(3)]
    assert sorted(b"Decoding" in process.communicate()[1] for process in started) == [False, False, True]
    assert [process.returncode for process in started] == [0, 0, 0]


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    write({"pile/1.png": 1, tmp_path / "cache": b""})
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        read()


def test_loading_takes_a_fraction_of_the_decoded_size(monkeypatch):
    monkeypatch.setattr(stored, "MOST_IN_MEMORY", 2**18)
    monkeypatch.setattr(stored, "CHUNK_BYTES", 2**18)
    monkeypatch.setattr(parallel, "_MOST_THREADS", 2)
    write({f"labeled/{level % 2}/{level}.png": level for level in range(250)})
    tracemalloc.start()
    dataset = load(image_size=224)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset.images) == 200
    assert peak < 250 * 224 * 224 * 3 / 8


def test_the_benchmarks_copies_are_distinct_files_in_the_same_classes():
    write({"labeled/ant/1.png": 1, "labeled/bee/2.png": 2})
    benchmark.write_copies(list_classes(Path("labeled")), Path("copies"), 3)
    assert len({path.read_bytes() for path in Path("copies").glob("*/*")}) == 6
    assert levels(load(train="copies/").images) == [1, 1, 1, 2, 2, 2]
