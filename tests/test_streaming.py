"""Images that stay off the devices, and out of memory."""

import tracemalloc

import jax
import numpy as np
import pytest
from miniature import Trainer, assert_trees_equal, on_host, shrink

from decab_jax.data import stored
from decab_jax.data.npz import read_npz
from decab_jax.errors import InputError
from decab_jax.experiment import prepare
from decab_jax.training import feeds, platforms
from decab_jax.training.scoring import Scorer

IMAGES = np.random.default_rng(0).integers(0, 256, (50, 6, 8, 3), np.uint8)


@pytest.fixture
def little_memory(monkeypatch, tmp_path):
    """Room for ten of the 8×8 images. Returns the cache's folder."""
    monkeypatch.setattr(stored, "MOST_IN_MEMORY", 2000)
    monkeypatch.setattr(stored, "CHUNK_BYTES", 1000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/decab_jax/images"


@pytest.mark.parametrize(
    ("method", "devices", "steps_per_call"),
    [("decab+lla", 4, 0), ("openmatch", 2, 1), ("fixmatch+darp+crt", 1, 3), ("fixmatch+crest", 1, 0)],
)
def test_streaming_equals_the_resident_path_bit_for_bit(
    tiny_config, monkeypatch, method, devices, steps_per_call
):
    shrink(monkeypatch)
    monkeypatch.setattr(feeds, "_PLANNED_STEPS", 12)
    outcomes = []
    for stream in ("never", "always"):
        trainer = Trainer(tiny_config(method, {"stream": stream, "steps": 38}), devices, steps_per_call)
        first = trainer.first_state()
        # It goes back to the start, as it does after profiling.
        trainer.stepper.advance(trainer.place(first), 23)
        middle = trainer.stepper.advance(trainer.place(first), 7).state
        outcomes.append(on_host(trainer.stepper.advance(middle, 31)[:2]))
    assert_trees_equal(*outcomes)


def test_large_sources_give_the_same_data_set_and_scores_and_stream_unasked(tiny_config, request):
    small = prepare(tiny_config(), jax.devices("cpu"))
    assert not small.streams
    request.getfixturevalue("little_memory")
    large = prepare(tiny_config(), jax.devices("cpu"))
    assert large.streams
    assert large.settings == small.settings  # With the channels' statistics.
    for name in ("images", "validation_images", "test_images"):
        assert not isinstance(getattr(large.dataset, name), np.ndarray)
        np.testing.assert_array_equal(
            stored.in_memory(getattr(large.dataset, name)), getattr(small.dataset, name)
        )
    assert large.dataset.fingerprint() == small.dataset.fingerprint()


@pytest.mark.parametrize("on_disk", [False, True])
def test_each_test_image_counts_once(tiny_config, little_memory, monkeypatch, tmp_path, on_disk):
    monkeypatch.setattr(platforms, "evaluation_batch", lambda mesh, pixels: 16)
    np.savez(tmp_path / "images.npz", image=IMAGES)
    images, labels = read_npz(tmp_path / "images.npz", 0).images if on_disk else IMAGES, np.arange(50) % 3
    mesh, groups = prepare(tiny_config(), jax.devices("cpu")).mesh, {"head": np.arange(3)}
    scores = Scorer(images, labels, lambda _, images: images[:, 0, 0], groups, mesh)(1, None)
    assert scores["accuracy"] == pytest.approx(100 * np.mean(IMAGES[:, 0, 0].argmax(axis=-1) == labels))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("arrange", [np.ascontiguousarray, np.asfortranarray, lambda x: x[..., 0]])
def test_any_npz_is_read_by_row(little_memory, tmp_path, save, arrange):
    save(tmp_path / "images.npz", image=arrange(IMAGES), label=np.arange(50))
    found, rows = read_npz(tmp_path / "images.npz", 0), np.array([49, 0, 7, 7])
    expected = np.broadcast_to(arrange(IMAGES).reshape(50, 6, 8, -1), IMAGES.shape)
    assert isinstance(found.images, stored.ImageFile)
    np.testing.assert_array_equal(found.images[rows], expected[rows])


def test_the_cache_is_reused_until_the_source_changes_or_it_is_damaged(little_memory, tmp_path):
    def read():
        images = stored.in_memory(read_npz(path, 0).images)
        (pixels,) = little_memory.rglob("pixels")
        return images, pixels, pixels.stat().st_mtime_ns

    np.savez(path := tmp_path / "images.npz", image=IMAGES)
    _, pixels, written = read()
    assert read()[1:] == (pixels, written)
    pixels.write_bytes(b"short")
    np.testing.assert_array_equal(read()[0], IMAGES)
    np.savez(path, image=IMAGES[::-1])
    np.testing.assert_array_equal(read()[0], IMAGES[::-1])


def test_a_source_that_is_damaged_near_its_end_is_refused_and_not_kept(little_memory, tmp_path):
    np.savez(path := tmp_path / "images.npz", image=IMAGES)
    path.write_bytes(path.read_bytes().replace(IMAGES[-1].tobytes(), IMAGES[0].tobytes()))
    with pytest.raises(InputError, match="CRC"):
        read_npz(path, 0)
    assert not list(little_memory.rglob("pixels"))


def test_a_cache_that_cannot_be_written_is_named(little_memory, tmp_path):
    (tmp_path / "cache").touch()
    np.savez(tmp_path / "images.npz", image=IMAGES)
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        read_npz(tmp_path / "images.npz", 0)


def test_reading_takes_a_fraction_of_the_sources_size(little_memory, monkeypatch, tmp_path):
    monkeypatch.setattr(stored, "CHUNK_BYTES", 2**16)
    np.savez(tmp_path / "images.npz", image=(images := np.zeros((1000, 64, 64, 3), np.uint8)))
    tracemalloc.start()
    read_npz(tmp_path / "images.npz", 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 10
