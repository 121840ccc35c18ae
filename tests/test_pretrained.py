"""Loading pretrained encoders from folders and from a hub on loopback, and what is refused."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file
from tiny_pretrained import MEAN, STD, write_dinov2, write_resnet

from decab_jax.errors import InputError
from decab_jax.models.pretrained import build_encoder, load_pretrained

both_families = pytest.mark.parametrize("write", [write_dinov2, write_resnet])


def edit_config(folder, file="config.json", **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_refused(name, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load_pretrained(str(name))
    assert str(name) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, tuple(found), tuple(expected))


def test_the_stored_description_and_names_stay_as_they_are(tmp_path):
    dinov2, resnet = (load_pretrained(str(write(tmp_path))) for write in (write_dinov2, write_resnet))
    sizes = {"width": 32, "depth": 2, "heads": 2, "hidden": 128, "patch": 4, "grid": 5, "epsilon": 1e-6}
    assert dinov2.architecture == {"family": "dinov2", **sizes}
    assert resnet.architecture == {"family": "resnet", "blocks": [2] * 4, "channels": 4, "bottleneck": False}
    params = dinov2.variables["params"]
    assert " ".join(sorted(params)) == "block0 block1 class_position class_token norm patches positions"
    block = "attention_gain attention_norm expand key mlp_gain mlp_norm output query reduce value"
    assert " ".join(sorted(params["block0"])) == block
    assert sorted(resnet.variables["params"]["stage1_block0"]) == ["first", "second", "shortcut"]


@both_families
def test_variables_are_what_the_encoder_makes_at_any_size(tmp_path, write):
    architecture, variables, mean, std = load_pretrained(str(write(tmp_path)))
    assert (mean, std, set(variables)) == (MEAN, STD, {"params", "batch_stats"})
    assert {(type(leaf), leaf.dtype.name) for leaf in jax.tree.leaves(variables)} == {(np.ndarray, "float32")}
    encoder = build_encoder(json.loads(json.dumps(architecture)), jnp.bfloat16)
    for size in ((4, 4), (50, 33)):
        made = jax.eval_shape(lambda x: encoder.init(jax.random.key(0), x, False), np.zeros((1, *size, 3)))
        ours, theirs = (
            flatten_dict(jax.tree.map(lambda x: (x.shape, x.dtype), tree)) for tree in (variables, made)
        )
        assert ours == theirs


@both_families
def test_features_tell_colours_apart_and_leave_the_variables_alone(tmp_path, write):
    pretrained = load_pretrained(str(write(tmp_path)))
    colours = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200], [190, 190, 40]]).repeat(2, axis=0)
    images = (colours[:, None, None] + np.random.default_rng(0).integers(-20, 20, (8, 8, 8, 3))) / 255
    encoder = build_encoder(pretrained.architecture, jnp.float32)
    features = jax.jit(lambda x: encoder.apply(pretrained.variables, x, False))((images - MEAN) / STD)
    distances = np.linalg.norm(features[::2, None] - features[None, 1::2], axis=-1)
    assert distances.argmin(axis=1).tolist() == [0, 1, 2, 3]
    assert_same(pretrained, load_pretrained(str(tmp_path)))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_weights_become_float32(tmp_path, dtype):
    full = load_pretrained(str(write_dinov2(tmp_path))).variables
    edit_weights(tmp_path, lambda named: {name: x.astype(dtype) for name, x in named.items()})
    half = load_pretrained(str(tmp_path)).variables
    for found, original in zip(jax.tree.leaves(half), jax.tree.leaves(full), strict=True):
        np.testing.assert_array_equal(found, original.astype(dtype).astype(np.float32), strict=True)


def test_a_folder_may_be_under_home_have_a_classifier_and_lack_its_preprocessing(tmp_path, monkeypatch):
    plain = load_pretrained(str(folder := write_dinov2(tmp_path / "model")))
    head = {"classifier.bias": np.ones(3, np.float32)}
    edit_weights(folder, lambda named: {f"dinov2.{name}": x for name, x in named.items()} | head)
    (folder / "preprocessor_config.json").unlink()
    monkeypatch.setenv("HOME", str(tmp_path))
    imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    assert_same(load_pretrained("~/model"), plain._replace(**imagenet))


def test_dinov2_refuses_an_image_smaller_than_a_patch(tmp_path):
    architecture, variables, _, _ = load_pretrained(str(write_dinov2(tmp_path)))
    with pytest.raises(InputError, match="at least 4×4 pixels, not 9×3"):
        build_encoder(architecture, jnp.float32).apply(variables, np.zeros((1, 9, 3, 3)), False)


def test_an_unknown_family_is_refused():
    with pytest.raises(InputError, match="dinov2, resnet, not 'convnext'"):
        build_encoder({"family": "convnext"}, jnp.float32)


@pytest.mark.parametrize(
    ("write", "changes", "cause"),
    [
        (write_dinov2, {"model_type": "vit"}, "architecture is vit; those supported"),
        (write_dinov2, {"use_swiglu_ffn": True}, "use_swiglu_ffn must be False"),
        (write_dinov2, {"hidden_size": 64}, r"has shape \(32, 3, 4, 4\), where config.json implies \(64,"),
        (write_dinov2, {"patch_size": "4"}, "patch_size must be a positive integer"),
        (write_dinov2, {"num_attention_heads": 5}, "a divisor of 32"),
        (write_dinov2, {"num_hidden_layers": 3}, "lack encoder.layer.2"),
        (write_dinov2, {"num_hidden_layers": 1}, "include encoder.layer.1"),
        (write_dinov2, {"file": "preprocessor_config.json", "image_std": [0.5]}, "std must be three numbers"),
        (write_resnet, {"pretrained_cfg": {"std": [1, 0, 1]}}, "std must be positive"),
        (write_resnet, {"architecture": "resnet18d"}, "architecture is resnet18d"),
        (write_resnet, {"architecture": "resnet50"}, "lack layer1.0.bn3"),
        (write_resnet, {"model_args": {"act_layer": "silu"}}, "model_args must be absent"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, write, changes, cause):
    edit_config(write(tmp_path), **changes)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (np.ones(32, np.int8), "stored as I8"),
        (np.ones(32, jnp.float8_e4m3fn), "stored as F8_E4M3"),
        (np.full(32, np.nan, np.float32), "not finite"),
    ],
)
def test_unusable_numbers_are_refused(tmp_path, tensor, cause):
    edit_weights(write_dinov2(tmp_path), lambda named: named | {"layernorm.bias": tensor})
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_file_is_refused(tmp_path, file, kept):
    path = write_dinov2(tmp_path) / file
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(tmp_path, f"{file} is .*unreadable")


def test_what_is_not_a_models_folder_is_refused(tmp_path):
    assert_refused(tmp_path, "has no config.json")
    assert_refused(tmp_path / "absent", "no such folder$")
    pickle = (write_resnet(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "has no model.safetensors .*pickles")
    assert_refused(pickle, "is a file")


class Hub(BaseHTTPRequestHandler):
    """Serves the files under its server's `root`, and otherwise fails as the real hub does."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        model, _, file = self.path.lstrip("/").partition("/resolve/")
        path = self.server.root / model / file.partition("/")[2]
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if path.is_file() else 404)
        if not path.is_file():
            self.send_header("X-Error-Code", "EntryNotFound" if path.parent.is_dir() else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path / "hub", []
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_model_from_the_hub_needs_the_network_only_once(hub):
    folder = write_dinov2(hub.root / "someone/tiny")
    (folder / "preprocessor_config.json").unlink()
    assert_same(load_pretrained("someone/tiny"), load_pretrained(str(folder)))
    hub.requests.clear()
    assert_same(load_pretrained("someone/tiny"), load_pretrained(str(folder)))
    assert not hub.requests


def test_what_the_hub_cannot_give_is_refused(hub, monkeypatch):
    assert_refused("someone/absent", "no such folder, nor a public model")
    (write_resnet(hub.root / "someone/old") / "model.safetensors").unlink()
    assert_refused("someone/old", "has no model.safetensors")
    write_resnet(hub.root / "someone/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused("someone/tiny", "not in the cache, and the hub is unreachable")
