import os

import numpy as np
import onnx
import pytest

import popxl
from popxl.errors import ModelImportError
from popxl.importers.onnx import UnsupportedModelError, unsupported_nodes
from tests.importers.onnx.running import normal, parse, run

W = normal(4, 4)
BODY = "body = b (first, second) => (first) {}"


def linear():
    return parse("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=W)


def test_one_error_lists_every_node_and_the_query_agrees(ir):
    proto = parse(
        """g (float[N, 4] x, int64[2] shape, bool flag) => (float[?] y) {
            [first] a = local.Mystery(x)
            b = Relu(a)
            [second] c = Det(b)
            [third] d = Reshape(c, shape)
            [fourth] e = Pad<mode = "mirror">(d, pads)
            [fifth] f = Relu<slope = 2>(e)
            [dead] unused = Unique(x)
            y = If(flag) <
                then_branch = t () => (float[?] p) { [inside] p = local.Mystery(f) },
                else_branch = e () => (float[?] q) { [unknown] q = Add(f, nowhere) }
            >
        }""",
        pads=[0, 0],
    )
    with pytest.raises(UnsupportedModelError) as caught:
        popxl.from_onnx(proto, {"N": 2})
    nodes = list(caught.value.nodes)
    assert [node.name for node in nodes] == [
        "first",
        "second",
        "third",
        "fourth",
        "fifth",
        "inside",
        "unknown",
    ]
    for text in (
        "local.Mystery 'first', 'inside'",
        "'shape' is known only at run time",
        "'mirror'",
        "`slope`",
        "'nowhere'",
        __file__,
    ):
        assert text in str(caught.value)
    assert unsupported_nodes(proto, {"N": 2}) == unsupported_nodes(proto) == nodes
    assert ir.graphs == (ir.main_graph,)
    with pytest.raises(UnsupportedModelError):  # rather than a complaint about N, which would cure nothing
        popxl.from_onnx(proto)
    assert unsupported_nodes(linear()) == []


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = MatMul(x, x)", "MatMul 'y': matmul"),
        ("y = Gather(x, big)", "the index 1099511627776 is out of range"),
        ("y = Cast<to = 8>(x)", "string tensors"),
        ("y = Cast(x)", "attribute `to` is missing"),
        ("y = Add(x)", "input `b` is missing"),
        ("y = Relu(x, x)", "takes at most 1"),
        ("z, y = Relu(x)", "lists 2 outputs"),
        ("y = Softmax<axis = 2>(x)", "axis 2 is out of range"),
        ("y = Attention(x, x, x)", "Attention 'y'"),
        (f"y = Scan<num_scan_inputs = 2, {BODY}>(x, big)", r"one length, but have \[3, 1\]"),
        (f"y = Scan<num_scan_inputs = 2, scan_output_axes = [2], {BODY}>(x, x)", "axis 2 is out of range"),
        ("y = Relu(z) z = Relu(y)", "cycle"),
        ("y = local.Again(x)", "nest more than"),
    ],
)
def test_a_bad_node(nodes, message):
    again = '<domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }'
    with pytest.raises(ModelImportError, match=message):
        popxl.from_onnx(parse(f"g (float[3, 4] x) => (float[?] y) {{ {nodes} }}", 23, again, big=[2**40]))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(UnsupportedModelError, match="opset 99 is newer"):
        popxl.from_onnx(parse("g (float[3] x) => (float[3] y) { y = Relu(x) }", opset=99))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"unresolved dimensions: 'x' \[N, 4\].*input_shapes=\{'x': \(1, 4\)\}"),
        ({"input_shapes": {"z": (1, 4)}}, r"the inputs are \['x'\] and their dimensions are \['N'\]"),
        ({"input_shapes": {"x": (1, 5)}}, r"declares \[N, 4\]"),
        ({"input_shapes": {"x": (-1, 4)}}, "negative"),
        ({"input_shapes": {"N": 1}, "outputs": ["z"]}, "'z' is among the outputs"),
        ({"input_shapes": {"N": 1}, "weights": ["x"]}, "no such initializer"),
        ({"input_shapes": {"N": 1}, "constants": {"z": 1}}, "'z' is among the constants"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ModelImportError, match=message):
        popxl.from_onnx(linear(), **options)


def test_one_inputs_shape_settles_a_dimension_for_the_others():
    model = popxl.from_onnx(
        parse("g (float[N] a, float[N, 1] b) => (float[?, ?] y) { y = Add(a, b) }"), {"a": [3]}
    )
    assert model.inputs["b"].shape == (3, 1)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = tmp_path / "cut.onnx"
    whole = linear()
    del whole.opset_import[1:]
    data = whole.SerializeToString()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ModelImportError, match=r"cut.onnx is not an ONNX model, or is truncated"):
            popxl.from_onnx(path, {"N": 1})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 a checkpoint", "zip archive"),
        (b"just some text\n", "not an ONNX model"),
        (onnx.numpy_helper.from_array(W).SerializeToString(), "not an ONNX model"),
    ],
)
def test_other_kinds_of_file(data, message):
    with pytest.raises(ModelImportError, match=message):
        popxl.from_onnx(data)


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.onnx"):
        popxl.from_onnx(tmp_path / "absent.onnx")
    with pytest.raises(ModelImportError, match="is a folder"):
        popxl.from_onnx(tmp_path)
    with pytest.raises(TypeError, match="not int"):
        popxl.from_onnx(3)
    with open(__file__) as text, pytest.raises(TypeError, match="binary mode"):
        popxl.from_onnx(text)


def test_a_weight_with_too_little_data():
    proto = linear()
    proto.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(ModelImportError, match=r"'w' does not fill its shape \[4, 4\]"):
        popxl.from_onnx(proto, {"N": 1})


def saved_with_data_at(folder, location, **fields):
    proto = linear()
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location, **fields)
    proto.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def check_loads(path):
    np.testing.assert_array_equal(run(path, {"x": np.eye(4)})[0], W)


def test_external_data_as_onnx_saves_it(tmp_path, monkeypatch):
    onnx.save(linear(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    check_loads(tmp_path / "m.onnx")
    check_loads(onnx.load(tmp_path / "m.onnx"))
    monkeypatch.chdir(tmp_path)
    check_loads("m.onnx")
    with pytest.raises(ModelImportError, match="give that file's path"):
        check_loads(onnx.load("m.onnx", load_external_data=False))


def test_external_data_at_an_offset_in_a_subfolder_and_through_links(tmp_path):
    path = saved_with_data_at(tmp_path / "real", "data\\w.bin", offset=3)
    (path.parent / "data").mkdir()
    (path.parent / "data" / "w.bin").write_bytes(b"abc" + W.tobytes() + b"more")
    (tmp_path / "folder").symlink_to(path.parent)
    (tmp_path / "file.onnx").symlink_to(path)
    for each in (path, tmp_path / "folder" / "model.onnx", tmp_path / "file.onnx"):
        check_loads(each)


def test_a_pointer_is_not_read_as_weights(tmp_path):
    path = saved_with_data_at(tmp_path, "w.bin")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize {W.nbytes}\n"
    assert len(pointer) > W.nbytes
    (tmp_path / "w.bin").write_text(pointer)
    with pytest.raises(ModelImportError, match=r"'w.bin', which is a Git LFS pointer"):
        check_loads(path)


def test_a_missing_or_short_weights_file(tmp_path):
    path = saved_with_data_at(tmp_path, "w.bin")
    assert unsupported_nodes(path, {"N": 1}) == []  # it reads no weight
    with pytest.raises(ModelImportError, match=r"'w' is in 'w.bin', but there is no such file"):
        check_loads(path)
    (tmp_path / "w.bin").write_bytes(W.tobytes()[:-1])
    with pytest.raises(ModelImportError, match="has only 63 bytes"):
        check_loads(path)
    with pytest.raises(ModelImportError, match="needs 64 bytes"):
        check_loads(saved_with_data_at(tmp_path, "w.bin", length=60))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelImportError, match="no such file"):
        check_loads(saved_with_data_at(tmp_path, "pipe"))


@pytest.mark.parametrize(
    "location",
    ["../model2/w.bin", "sub/../../model2/w.bin", "..\\model2\\w.bin", "{}/w.bin", "link", "sub/w.bin"],
)
def test_external_data_outside_the_folder(tmp_path, location):
    outside = tmp_path / "model2"
    path = saved_with_data_at(tmp_path / "model", location.format(outside))
    outside.mkdir()
    (outside / "w.bin").write_bytes(W.tobytes())
    (path.parent / "link").symlink_to(outside / "w.bin")
    (path.parent / "sub").symlink_to(outside)
    with pytest.raises(ModelImportError, match="outside the model's folder"):
        check_loads(path)


@pytest.mark.parametrize(
    ("store", "is_allowed"), [("models--a--b/blobs", True), ("blobs/0f", True), ("private", False)]
)
def test_a_hugging_face_snapshot(tmp_path, store, is_allowed):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/123/onnx"
    saved_with_data_at(blobs, "model.onnx_data").rename(blobs / "aa")
    for folder in (snapshot, tmp_path / store):
        folder.mkdir(parents=True, exist_ok=True)
    (tmp_path / store / "data").write_bytes(W.tobytes())
    (blobs / "bb").symlink_to(tmp_path / store / "data")
    (snapshot / "model.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/bb")
    if is_allowed:
        check_loads(snapshot / "model.onnx")
    else:
        with pytest.raises(ModelImportError, match="outside the model's folder"):
            check_loads(snapshot / "model.onnx")
