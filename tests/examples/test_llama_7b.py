import numpy as np

import popxl_addons as addons
from benchmarks.llama_7b import Generator
from examples.tune_llama import Config

TINY = Config(layers=2, width=64, hidden=48, heads=8, kv_heads=4, vocabulary=96, length=8)


def reference(stored, tokens):
    """A whole Llama on the whole sequence, with no shards and no cache."""
    w = {name.removesuffix(".weight"): array.astype(np.float64) for name, array in stored.items()}
    count, x = len(tokens), w["embedding"][tokens]
    angles = np.arange(count)[:, None, None] * 10000 ** (-np.arange(4) / 4)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def turned(t):
        turns = (t[..., :4] + 1j * t[..., 4:]) * np.exp(1j * angles)
        return np.concatenate([turns.real, turns.imag], -1)

    for at in ("layers.0.", "layers.1."):
        matrices = (np.hstack(part) for part in np.split(w[at + "qkv"], [16, 24], 2))
        q, k, v = ((norm(x, at + "norm1") @ matrix).reshape(count, -1, 8) for matrix in matrices)
        scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", turned(q), turned(k).repeat(2, 1)) / 8**0.5))
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + mixed.reshape(count, -1) @ np.vstack(w[at + "mix"])
        gate, up = (norm(x, at + "norm2") @ np.hstack(w[at + name]) for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ np.vstack(w[at + "down"])
    return norm(x, "norm") @ np.hstack(w["head"])


def test_sharded_decoding_from_a_mapped_file_agrees_with_numpy(tmp_path):
    path = tmp_path / "llama.safetensors"
    logits = np.stack(list(Generator(TINY, path).steps([1, 5], 6)))
    tokens = [1, 5, *logits[1:-1].argmax(1)]
    np.testing.assert_allclose(logits, reference(addons.read_weights(path), tokens), atol=0.03)
    assert len(set(tokens)) > 3
