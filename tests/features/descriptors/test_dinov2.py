import json
import shutil
import sys

import numpy as np
import pytest
from scipy.special import erf, softmax
from sklearn.preprocessing import normalize

from sharedparts.features import Dinov2, Vocabulary
from sharedparts.features.descriptors import dinov2
from sharedparts.features.descriptors.kinds import to_settings
from sharedparts.inputs.data import Reader
from sharedparts.model import Corpus

WIDTH, HEADS, LAYERS, SIDE = 8, 2, 2, 3


@pytest.fixture
def network(tmp_path):
    """A folder with a tiny random network in the published layout, and its weights."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    matrices = {f"attention.attention.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    matrices |= {"attention.output.dense": (WIDTH, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    matrices |= {"mlp.fc1": (16, WIDTH), "mlp.fc2": (WIDTH, 16)}
    modules = {f"encoder.layer.{n}.{k}": v for n in range(LAYERS) for k, v in matrices.items()}
    modules |= {"layernorm": (WIDTH,), "embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    for n in range(LAYERS):
        shapes |= {f"encoder.layer.{n}.layer_scale{k}.lambda1": (WIDTH,) for k in (1, 2)}
    shapes["embeddings.cls_token"] = (1, 1, WIDTH)
    shapes["embeddings.position_embeddings"] = (1, 1 + SIDE**2, WIDTH)
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    weights["embeddings.patch_embeddings.projection.weight"] /= 20

    folder = tmp_path / "network"
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "dinov2", "patch_size": 14, "hidden_size": WIDTH}
    config |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "layer_norm_eps": 1e-6}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, weights


def literal_tokens(weights, image):
    """The network written out patch by patch and head by head, with no padding."""

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name, x):
        return x @ weights[f"{name}.weight"].reshape(-1, x.shape[1]).T + weights[f"{name}.bias"]

    pixels = ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    starts = range(0, 14 * SIDE, 14)
    patches = np.array([pixels[:, y : y + 14, x : x + 14].ravel() for y in starts for x in starts])
    x = linear("embeddings.patch_embeddings.projection", patches)
    x = np.vstack([weights["embeddings.cls_token"][0], x])
    x += weights["embeddings.position_embeddings"][0]
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        inputs = [
            np.hsplit(
                linear(f"{layer}.attention.attention.{name}", norm(f"{layer}.norm1", x)), HEADS
            )
            for name in ("query", "key", "value")
        ]
        scale = np.sqrt(WIDTH / HEADS)
        heads = np.hstack(
            [softmax(q @ k.T / scale, 1) @ v for q, k, v in zip(*inputs, strict=True)]
        )
        attended = linear(f"{layer}.attention.output.dense", heads)
        x += weights[f"{layer}.layer_scale1.lambda1"] * attended
        hidden = linear(f"{layer}.mlp.fc1", norm(f"{layer}.norm2", x))
        hidden *= (1 + erf(hidden / np.sqrt(2))) / 2
        x += weights[f"{layer}.layer_scale2.lambda1"] * linear(f"{layer}.mlp.fc2", hidden)
    tokens = norm("layernorm", x)
    return tokens / np.linalg.norm(tokens, axis=1, keepdims=True)


@pytest.mark.parametrize("context", [0, 0.5])
def test_descriptors_agree_with_a_literal_version(network, draw, context):
    folder, weights = network
    image = draw(width=46, height=42)
    points, descriptors = Dinov2(folder, context=context)(image)
    tokens = literal_tokens(weights, image[:, 2:44])
    expected = normalize(tokens[1:] + context * tokens[0])
    np.testing.assert_allclose(descriptors, expected, atol=1e-4)
    assert points[[0, 1, 3]].tolist() == [[8.5, 6.5], [22.5, 6.5], [8.5, 20.5]]


def test_a_vocabulary_follows_its_network_to_another_folder(network, folder, tmp_path):
    vocabulary = Vocabulary(4, Dinov2(network[0], area=70**2), progress=False)
    corpus = vocabulary.fit_transform(folder)
    moved = Dinov2(shutil.move(network[0], tmp_path / "moved"), area=70**2)
    restored = Vocabulary.restore(vocabulary.settings(), vocabulary.centres_, moved)
    assert restored == vocabulary
    np.testing.assert_array_equal(restored.transform(folder).words, corpus.words)


def test_a_fine_tuned_classifier_gives_its_backbones_descriptors(network, draw, tmp_path):
    tuned = shutil.copytree(network[0], tmp_path / "tuned")
    weights = {f"dinov2.{name}": x for name, x in network[1].items()}
    weights["classifier.weight"] = np.zeros((3, 2 * WIDTH), np.float32)
    pytest.importorskip("safetensors.numpy").save_file(weights, tuned / "model.safetensors")
    image = draw()
    np.testing.assert_array_equal(Dinov2(tuned)(image)[1], Dinov2(network[0])(image)[1])


def test_a_folder_without_the_network_is_explained(network, draw):
    (network[0] / "model.safetensors").write_text("half a download")
    with pytest.raises(OSError, match="Cannot load DINOv2"):
        Dinov2(network[0])(draw())


def test_a_missing_extra_is_explained(monkeypatch, tmp_path, draw):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"sharedparts\[dinov2\]"):
        Dinov2(tmp_path)(draw())


@pytest.mark.slow
def test_the_published_network_tells_similar_animals_apart_from_two_photos(real_data):
    kinds = ["cougar_body", "kangaroo", "llama", "rhino"]
    folders = [real_data / "caltech16/train" / kind for kind in kinds]
    paths = [path for folder in folders for path in sorted(folder.iterdir())[:6]]
    vocabulary = Vocabulary(100, "dinov2", progress=False).fit(paths[::6] + paths[1::6])
    corpus = vocabulary.transform(paths)
    counts = np.array([np.bincount(corpus[m].words, minlength=100) for m in range(24)])
    counts = counts.reshape(4, 6, 100)
    totals = counts[:, :2].sum(axis=1) + 0.1
    scores = counts[:, 2:] @ np.log(totals / totals.sum(axis=1, keepdims=True)).T
    assert np.mean(scores.argmax(axis=2) == np.arange(4)[:, None]) > 0.8


def test_a_download_is_pinned_and_checked(network, draw, monkeypatch):
    asked = []

    def download(source, name, revision, force_download):
        asked.append((revision, force_download))
        return network[0] / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    dinov2._load.cache_clear()
    with pytest.raises(OSError, match="is not the published file"):
        Dinov2()(draw())
    assert asked == [(dinov2.PINNED[Dinov2.source][0], again) for again in (False, True)]


def test_a_corpus_that_was_split_after_extraction_is_refused():
    vocabulary = Vocabulary.restore(
        {"features": to_settings(Dinov2()), "random_state": 0}, np.eye(4)
    )
    corpus = Corpus.from_arrays([[0, 1], [2, 3]], np.zeros((2, 2, 2)), vocabulary=vocabulary)
    assert len(Reader(False, False).in_words_of(corpus, corpus[1])) == 1
    with pytest.raises(ValueError, match="split the photos before"):
        Reader(False, False).in_words_of(corpus[0], corpus[1])
