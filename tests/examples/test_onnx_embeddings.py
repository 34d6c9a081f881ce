import numpy as np
from huggingface_hub import hf_hub_download

from examples import onnx_embeddings
from tests.importers.onnx.running import run_onnxruntime


def test_the_states_match_onnxruntime():
    path = hf_hub_download(onnx_embeddings.REPOSITORY, "onnx/model.onnx")
    tokens = onnx_embeddings.tokenise(onnx_embeddings.SENTENCES)
    assert not tokens["attention_mask"].all()
    states, _ = onnx_embeddings.embed(path, tokens)
    np.testing.assert_allclose(states, run_onnxruntime(path, tokens)[0], rtol=0, atol=1e-4)


def test_each_sentence_is_closest_to_its_paraphrase(capsys):
    onnx_embeddings.main()
    similarities = np.array([line.split()[:4] for line in capsys.readouterr().out.splitlines()], float)
    assert list((similarities - np.eye(4)).argmax(1)) == [1, 0, 3, 2]
