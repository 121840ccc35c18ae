"""The pretrained encoders against the originals in timm and transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_pretrained
from flax.traverse_util import flatten_dict

# Imported before conftest.py moves the caches, so that the weights are downloaded once and not every session.
from huggingface_hub import constants, errors, hf_hub_download
from sklearn.datasets import load_sample_images

from decab_jax.models import bicubic
from decab_jax.models.pretrained import build_encoder, from_timm, from_transformers, load_pretrained

torch = pytest.importorskip("torch", reason="needs the bench extra")
timm = pytest.importorskip("timm", reason="needs timm")
transformers = pytest.importorskip("transformers", reason="needs transformers")
safetensors_torch = pytest.importorskip("safetensors.torch")

MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small"]


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def their_features(model, images):
    output = model(torch.tensor(images).movedim(-1, 1))
    return getattr(output, "pooler_output", output)


def our_features(pretrained, images, dtype=jnp.float32):
    apply = jax.jit(build_encoder(pretrained.architecture, dtype).apply, static_argnums=2)
    return np.asarray(apply(pretrained.variables, images, False))


def photos(pretrained, height, width):
    """Photographs, since noise would not bring on DINOv2's large activations."""
    crops = np.stack([photo[100 : 100 + height, 200 : 200 + width] for photo in load_sample_images().images])
    return ((crops / 255 - pretrained.mean) / pretrained.std).astype(np.float32)


@pytest.fixture(scope="module", params=MODELS)
def published(request):
    """Our model and theirs, each loaded from the hub by its own library."""
    name = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)  # Whatever the environment asks for.
        try:
            hf_hub_download(name, "config.json")
        except errors.LocalEntryNotFoundError:
            pytest.skip("needs the Hugging Face hub")
        if name.startswith("timm/"):
            return load_pretrained(name), timm.create_model(f"hf-hub:{name}", True, num_classes=0).eval()
        return load_pretrained(name), transformers.Dinov2Model.from_pretrained(name)


@pytest.mark.parametrize("size", [(224, 224), (75, 131)])
def test_published_models_give_the_originals_features(published, size):
    ours, theirs = published
    images = photos(ours, *size)
    with torch.no_grad():
        assert error(our_features(ours, images), their_features(theirs, images).numpy()) < 5e-5


def test_published_models_stay_close_in_bfloat16(published):
    ours, theirs = published
    images = photos(ours, 112, 112)
    features = our_features(ours, images, jnp.bfloat16)
    assert features.dtype == np.float32
    with torch.no_grad():
        assert 1e-4 < error(features, their_features(theirs, images).numpy()) < 0.05


def test_published_models_bring_their_normalisation(published):
    assert (published[0].mean, published[0].std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.mark.parametrize("size", [(1, 1), (3, 16), (7, 7), (20, 2)])
def test_resizing_is_pytorchs(size):
    grid = np.random.default_rng(0).normal(size=(7, 7, 2)).astype(np.float32)
    theirs = torch.nn.functional.interpolate(torch.tensor(grid).movedim(-1, 0)[None], size, mode="bicubic")
    np.testing.assert_allclose(bicubic.resize(grid, *size), theirs[0].movedim(0, -1), atol=1e-5)


def small_dinov2(folder):
    return transformers.Dinov2Model.from_pretrained(tiny_pretrained.write_dinov2(folder))


def small_resnet(folder):
    """timm's ResNet-18, narrow enough to be quick."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=0, channels=(4, 8, 16, 32), zero_init_last=False)
    model.conv1, model.bn1 = torch.nn.Conv2d(3, 4, 7, 2, 3, bias=False), torch.nn.BatchNorm2d(4)
    model.layer1[0] = timm.models.resnet.BasicBlock(4, 4)  # Its own expects a stem of 64 channels.
    safetensors_torch.save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    return model


@pytest.mark.parametrize("size", [(4, 4), (7, 5), (20, 20), (21, 23), (45, 9)])
def test_dinov2_treats_every_size_as_the_original_does(tmp_path, size):
    model, images = small_dinov2(tmp_path), np.random.default_rng(0).normal(size=(2, *size, 3)).astype("f")
    theirs = their_features(model, images).detach().numpy()
    assert error(our_features(load_pretrained(str(tmp_path)), images), theirs) < 1e-5


@pytest.mark.parametrize("size", [(1, 1), (5, 2)])
def test_resnets_treat_tiny_images_as_the_original_does(tmp_path, size):
    model = small_resnet(tmp_path).eval()
    images = np.random.default_rng(0).normal(size=(2, *size, 3)).astype(np.float32)
    theirs = their_features(model, images).detach().numpy()
    assert error(our_features(load_pretrained(str(tmp_path)), images), theirs) < 1e-5


def as_ours(architecture, model, tensors):
    """The model's state, with those tensors in place of its own, in our layout."""
    named = {name: x for name, x in model.state_dict().items() if x.is_floating_point()} | tensors
    if architecture["family"] == "resnet":
        return from_timm.variables(architecture, {name: x.numpy() for name, x in named.items()})
    # transformers renames the layers that it loads.
    stored = {"q_proj": "attention.query", "k_proj": "attention.key", "v_proj": "attention.value"}
    for new, old in (stored | {"o_proj": "output.dense"}).items():
        named = {name.replace(new, old): x for name, x in named.items()}
    return from_transformers.variables(architecture, {name: x.numpy() for name, x in named.items()})


@pytest.mark.parametrize("make", [small_dinov2, small_resnet])
def test_training_in_a_loop_gives_the_originals_gradients_and_statistics(tmp_path, make):
    model, rng = make(tmp_path).train(), np.random.default_rng(0)
    architecture, variables, _, _ = load_pretrained(str(tmp_path))
    encoder = build_encoder(architecture, jnp.float32)
    images, weights = rng.normal(size=(4, 45, 66, 3)).astype("f"), rng.normal(size=(4, 32)).astype("f")

    def loss(params):
        features, changed = encoder.apply(variables | {"params": params}, images, True, mutable="batch_stats")
        return (features * weights).sum(), changed.get("batch_stats", {})

    def step(_, carried):
        return jax.grad(loss, has_aux=True)(carried[0])

    start = variables["params"], variables["batch_stats"]
    gradients, statistics = jax.jit(lambda count: jax.lax.fori_loop(0, count, step, start))(1)
    (their_features(model, images) * torch.tensor(weights)).sum().backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    theirs = as_ours(architecture, model, found)
    for path, expected in flatten_dict(theirs["params"]).items():
        # The floor is for the keys' bias, which the softmax cancels.
        tolerance = 2e-3 * np.abs(expected).max() + 1e-5
        np.testing.assert_allclose(flatten_dict(gradients)[path], expected, atol=tolerance, err_msg=str(path))
    for path, expected in flatten_dict(theirs["batch_stats"]).items():
        # PyTorch's running variance has Bessel's correction, over as few as 24 values here.
        tolerance = {"atol": 1e-5} if path[-1] == "mean" else {"rtol": 0.02}
        np.testing.assert_allclose(flatten_dict(statistics)[path], expected, **tolerance)
