import jax
import numpy as np
import pytest
from PIL import ExifTags, Image
from scripted import ScriptedNetwork, copies_of, make_method, make_task, run_loss, softmax

from decab_jax.config.settings import resolve
from decab_jax.data.picture import read_picture
from decab_jax.errors import InputError
from decab_jax.methods.cdmad import CDMAD
from decab_jax.methods.fixmatch import FixMatch
from decab_jax.methods.remixmatch import ReMixMatch

LABELED, WEAK, STRONG = np.random.default_rng(0).normal(size=(3, 3, 3)).astype(np.float32)
SCALE, LABELS = np.float32([2, 0.5, -1]), [1, 0, 2]  # So SCALE is the logits of an image of ones.
METHOD = make_method(FixMatch(threshold=0.0, soft_targets=True), CDMAD(), counts=(1, 7, 2))


class TwoModes(ScriptedNetwork):
    """Its features are three times as large in evaluation mode."""

    def encode(self, *batches, train=True):
        return [features * (1 if train else 3) for features in super().encode(*batches)]


@jax.jit
def run(step):
    def total(scale):
        network = TwoModes({"classifier": lambda h: h * scale[None]})
        copies = copies_of(network, live=TwoModes(network.heads), scored=None, teacher=None)
        result = run_loss(METHOD, network, LABELED, LABELS, WEAK, (STRONG,), step=step, copies=copies)
        assert network.passes == [[3], [3, 3]]  # The blank image stays out of the running statistics.
        return result.losses["loss"], result

    return jax.grad(total, has_aux=True)(SCALE)


@pytest.mark.parametrize(("step", "bias"), [(199, 0), (200, SCALE)])
def test_after_the_warm_up_the_blank_images_logits_leave_the_targets_and_nothing_else(step, bias):
    gradient, result = run(step)
    q = softmax(WEAK * SCALE - bias)
    np.testing.assert_allclose(result.pseudo_labels.probabilities, q, rtol=1e-5)
    expected = sum(x * (softmax(x * SCALE) - t) for x, t in [(LABELED, np.eye(3)[LABELS]), (STRONG, q)])
    np.testing.assert_allclose(gradient, expected.mean(axis=0), atol=1e-6)


@pytest.mark.parametrize(("reference", "blank"), [("", [1, 1, 1]), ("#ff0033", [2, -2, -1.2])])
def test_prediction_subtracts_the_normalised_references_logits_in_evaluation_mode(reference, blank):
    method = make_method(FixMatch(), CDMAD(reference=reference), counts=(1, 7, 2))
    network = TwoModes({"classifier": lambda h: h * SCALE[None]})
    logits = jax.jit(lambda: method.predict(network, {}, method.init_memory(), 3 * WEAK))()
    np.testing.assert_allclose(logits, 3 * SCALE * (WEAK - blank), atol=1e-5)


@pytest.fixture
def settings(tiny_config):
    def resolved(name, classes=10, pool_size=100):
        return resolve(tiny_config(name), make_task((1,) * classes, pool_size=pool_size))

    return resolved


def test_the_bases_take_soft_unsharpened_targets(settings):
    assert settings("fixmatch+cdmad").base == FixMatch(threshold=0.0, soft_targets=True, passes="separate")
    weights = {"unlabeled_weight": 2.0, "rotation_weight": 1.0, "weak_labeled_weight": 1.0}
    assert settings("remixmatch+cdmad").base == ReMixMatch(temperature=1.0, **weights)


@pytest.mark.parametrize(
    ("classes", "pool_size", "decay"), [(10, 29_989, 0.04), (100, 100, 0.08), (100, 29_900, 0.01)]
)
def test_weight_decay_depends_on_the_data(classes, pool_size, decay, settings):
    assert settings("fixmatch+cdmad", classes, pool_size).optimizer.weight_decay == decay


def read(text, height=2, width=4):
    picture = read_picture("cdmad.reference", str(text), height, width)
    assert (picture.shape, picture.dtype) == ((height, width, 3), np.uint8)
    return picture.astype(int)


@pytest.mark.parametrize("text", ["red", " Red ", "#F00", "#ff0000ff", "rgb(255, 0, 0)", "hsl(0, 100%, 50%)"])
def test_a_colour_fills_the_picture_even_beside_a_file_of_that_name(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "red").touch()
    assert np.all(read(text) == [255, 0, 0])


@pytest.mark.parametrize(
    ("name", "mode", "stored", "shown"),
    [
        ("my photo é.JPG", "RGB", (200, 100, 50), (200, 100, 50)),
        ("print.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("palette.gif", "P", (200, 100, 50), (200, 100, 50)),
        ("grey.bmp", "L", 77, 77),
        ("scan.png", "1", 1, 255),
        ("deep.png", "I;16", 0x8080, 128),
        ("deep.tif", "I;16B", 0x4040, 64),
        ("clear.png", "RGBA", (0, 0, 0, 0), 255),
        ("tinted.png", "LA", (0, 51), 204),
    ],
)
def test_a_file_is_read_as_a_viewer_shows_it(name, mode, stored, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.new(mode, (9, 7), stored).save(tmp_path / name)
    assert np.abs(read(f"~/{name}") - shown).max() <= 2


def test_a_photograph_is_turned_upright_and_cropped_about_its_centre(tmp_path):
    pixels, exif = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise.
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path / "turned.png"), np.rot90(pixels, -1)[2:4])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("whte", "neither a file nor a colour, such as white"),
        ("missing.png", "neither a file nor a colour"),
        ("~no-such-user/blank.png", "neither a file nor a colour"),
        ("rgba(255, 0, 0, 1)", "without an opacity"),
        (".", "cannot be read as an image"),
        ("notes.png", "cannot be read as an image"),
        ("cut.png", "cannot be read as an image.*truncated"),
        ("float.tif", "no fixed range"),
    ],
)
def test_an_unusable_reference_is_refused_with_the_settings(text, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.png").write_text("Not an image.")
    Image.new("F", (2, 2), 0.5).save("float.tif")
    Image.linear_gradient("L").save("whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:100])
    with pytest.raises(InputError, match=rf"^cdmad\.reference.*{reason}"):
        CDMAD(reference=text)
