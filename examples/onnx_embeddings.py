"""Embeds sentences with all-MiniLM-L6-v2, imported from ONNX, and prints how alike they are.

The first run downloads the model (90 MB) from Hugging Face.

    pip install onnx huggingface_hub tokenizers
    python examples/onnx_embeddings.py
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import popxl
from popxl import ops

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The compiler plans where each tensor lives.",
    "Memory for every array is assigned before the program runs.",
    "A heron stood in the shallows.",
    "The tall grey bird waited at the edge of the river for a fish.",
]


def tokenise(sentences: list[str]) -> dict[str, np.ndarray]:
    """The model's three inputs, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def embed(path: str, tokens: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The model's vector for each token, and a unit vector for each sentence."""
    model = popxl.from_onnx(path, input_shapes=tokens)
    with model.ir.main_graph:
        sources = {name: popxl.h2d_stream(t.shape, t.dtype, name) for name, t in model.inputs.items()}
        inputs = {name: ops.host_load(source) for name, source in sources.items()}
        (states,) = model(inputs)

        # The results are ordinary tensors, so the pooling is more ops.
        mask = ops.unsqueeze(ops.cast(inputs["attention_mask"], popxl.float32), 2)
        totals = ops.sum(states * mask, 1)
        embeddings = totals / ops.l2(totals, 1, keepdims=True)
        sinks = [popxl.d2h_stream(t.shape, t.dtype) for t in (states, embeddings)]
        ops.host_store(sinks[0], states)
        ops.host_store(sinks[1], embeddings)

    with popxl.Session(model.ir, "ipu_model") as session:
        outputs = session.run({sources[name]: array for name, array in tokens.items()})
    return outputs[sinks[0]], outputs[sinks[1]]


def main() -> None:
    """Print each sentence's cosine similarity to the others."""
    _, embeddings = embed(hf_hub_download(REPOSITORY, "onnx/model.onnx"), tokenise(SENTENCES))
    for sentence, similarities in zip(SENTENCES, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:5.2f}" for value in similarities), "", sentence)


if __name__ == "__main__":
    main()
