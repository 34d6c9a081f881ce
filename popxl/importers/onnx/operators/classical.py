"""The dense operators of `ai.onnx.ml`, as scikit-learn's exporter writes them and onnxruntime computes them."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal, NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.files import read_tensor
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.registry import operator, standard
from popxl.importers.onnx.values import Operand, Value, cast, numpy_dtype, sliced
from popxl.ops.composite import scalar

Floats = list[float] | None
Ints = list[int] | None
Transform = Literal["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def _rows(x: Tensor) -> Tensor:
    """Samples as a float32 matrix. A vector is one sample."""
    if x.rank not in (1, 2):
        raise ValueError(f"it needs a vector or a matrix, but has the shape {x.shape}")
    return cast(x if x.rank == 2 else ops.unsqueeze(x, 0), popxl.float32)


def _per_feature(numbers: list[Any], x: Tensor, name: str) -> Tensor:
    if len(numbers) not in (1, *x.shape[-1:]):
        raise ValueError(f"`{name}` has {len(numbers)} values, which do not fit the shape {x.shape}")
    return scalar(np.array(numbers if len(numbers) > 1 else numbers[0]), x)


def _matches(x: Tensor, key: Tensor) -> Tensor:
    """As `==`, but NaN matches NaN."""
    is_equal = ops.equal(x, key)
    return is_equal | (ops.isnan(x) & ops.isnan(key)) if x.dtype.is_floating_point else is_equal


@operator("ai.onnx.ml.Scaler")
def _scaler(node: Node, x: Tensor, *, offset: list[float], scale: list[float]) -> Tensor:
    t = x if x.dtype is popxl.float64 else cast(x, popxl.float32)
    return cast((t - _per_feature(offset, t, "offset")) * _per_feature(scale, t, "scale"), popxl.float32)


@operator("ai.onnx.ml.Normalizer")
def _normalizer(node: Node, x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    rows = _rows(x)
    reduce: Any = {"MAX": ops.amax, "L1": ops.l1, "L2": ops.l2}[norm]
    size = reduce(rows, 1, keepdims=True)
    return ops.div(rows, ops.masked_fill(size, ops.equal(size, scalar(0, size)), 1)).reshape(x.shape)


@operator("ai.onnx.ml.Binarizer")
def _binarizer(node: Node, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    limit = math.floor(threshold) if x.dtype.is_int else threshold
    return ops.cast(ops.greater(x, scalar(limit, x)), x.dtype)


@operator("ai.onnx.ml.Imputer")
def _imputer(
    node: Node,
    x: Tensor,
    *,
    imputed_value_floats: Floats = None,
    imputed_value_int64s: Ints = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    new = imputed_value_int64s if x.dtype.is_int else imputed_value_floats
    if not new:
        raise ValueError(f"it has no values to impute into {x.dtype.name}")
    old = scalar(replaced_value_int64 if x.dtype.is_int else replaced_value_float, x)
    return ops.where(_matches(x, old), _per_feature(new, x, "imputed_value"), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def _feature_extractor(node: Node, x: Operand, indices: Operand) -> Value:
    rows = x.reshape((1, -1)) if len(x.shape) == 1 else x
    return standard("Gather", node, rows, indices.reshape((-1,)), axis=-1)


@operator("ai.onnx.ml.FeatureVectorizer")
def _feature_vectorizer(node: Node, *parts: Tensor, inputdimensions: list[int]) -> Tensor:
    """Each input is cut, or padded with zeros, to its width."""
    columns = []
    for t, width in zip(parts, inputdimensions, strict=True):
        rows = sliced(_rows(t if t.rank < 3 else t.reshape((len(t), -1))), 1, 0, width)
        columns.append(ops.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return ops.concat(columns, 1)


@operator("ai.onnx.ml.OneHotEncoder")
def _one_hot_encoder(node: Node, x: Tensor, *, cats_int64s: list[int], zeros: int = 1) -> Tensor:
    whole = ops.unsqueeze(cast(x, popxl.int64), x.rank)
    hits = ops.cast(ops.equal(whole, scalar(np.array(cats_int64s), whole)), popxl.int32)
    if not zeros:
        hits = hits * in_range(node, ops.max(hits, -1, keepdims=True), 2, 1, "a count of matching categories")
    return ops.cast(hits, popxl.float32)


@operator("ai.onnx.ml.LabelEncoder")
def _label_encoder(
    node: Node,
    x: Tensor,
    *,
    keys_floats: Floats = None,
    keys_int64s: Ints = None,
    keys_tensor: Any = None,
    values_floats: Floats = None,
    values_int64s: Ints = None,
    values_tensor: Any = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Any = None,
) -> Tensor:
    def array(floats: Floats, whole: Ints, stored: Any) -> Any:
        if stored is not None:
            return read_tensor(stored, node.conversion.model_path).ravel()
        return np.array(floats, np.float32) if floats else np.array(whole or [], np.int64)

    keys, values = (
        array(keys_floats, keys_int64s, keys_tensor),
        array(values_floats, values_int64s, values_tensor),
    )
    if not 0 < len(keys) == len(values):
        raise ValueError(f"it has {len(keys)} keys and {len(values)} values")
    default = array([default_float] if values.dtype.kind == "f" else None, [default_int64], default_tensor)
    hits = _matches(ops.unsqueeze(x, x.rank), scalar(keys.astype(numpy_dtype(x)), x))
    # The default is a last key, which everything matches.
    hits = ops.pad(ops.cast(hits, popxl.int32), [(0, 0)] * x.rank + [(0, 1)], "constant", 1)
    return ops.gather(node.tensor(np.append(values, default.astype(values.dtype))), ops.argmax(hits, x.rank))


@operator("ai.onnx.ml.ZipMap")
def _zip_map(
    node: Node, x: Operand, *, classlabels_int64s: Ints = None, classlabels_strings: list[str] | None = None
) -> Operand:
    """A graph has no maps, so the scores stay a matrix, whose columns are in the labels' order."""
    labels = classlabels_int64s or classlabels_strings or []
    if x.shape[-1:] != (len(labels),):
        raise ValueError(f"it has {len(labels)} labels for scores of the shape {x.shape}")
    return x


def _transformed(scores: Tensor, transform: str) -> Tensor:
    if transform == "SOFTMAX_ZERO":  # a score of zero stays zero
        is_zero = ops.less_equal(ops.abs(scores), scalar(1e-7, scores))
        scores = ops.masked_fill(scores, is_zero, -math.inf)
    if transform == "LOGISTIC":
        return ops.sigmoid(scores)
    return scores if transform == "NONE" else ops.softmax(scores, 1)


def _linear(rows: Tensor, coefficients: Any, intercepts: Floats, count: int | None = None) -> Tensor:
    features = rows.shape[1]
    count = len(coefficients) // features if count is None else count
    if len(coefficients) != count * features or len(intercepts or ()) not in (0, count):
        raise ValueError(
            f"{len(coefficients)} coefficients and {len(intercepts or ())} intercepts do not fit {features} features"
        )
    scores = rows @ scalar(np.reshape(coefficients, (count, features)).T, rows)
    return scores + scalar(np.array(intercepts), rows) if intercepts else scores


@operator("ai.onnx.ml.LinearRegressor")
def _linear_regressor(
    node: Node,
    x: Tensor,
    *,
    coefficients: list[float],
    intercepts: Floats = None,
    targets: int = 1,
    post_transform: Transform = "NONE",
) -> Tensor:
    if targets == 1 and post_transform != "NONE":
        raise ValueError("ONNX and onnxruntime disagree on whether a single target is transformed")
    return _transformed(_linear(_rows(x), coefficients, intercepts, targets), post_transform)


class Classes(NamedTuple):
    """The attributes that the classifiers share."""

    classlabels_ints: Ints = None
    classlabels_strings: list[str] | None = None
    post_transform: Transform = "NONE"

    def labels(self) -> list[int]:
        """The classes' labels."""
        if not self.classlabels_ints:
            raise ValueError("string tensors are not supported: fit the model to integer labels")
        return self.classlabels_ints

    def winners(self, node: Node, scores: Tensor) -> Tensor:
        """The label of each row's best column."""
        if scores.shape[1] != len(self.labels()):
            raise ValueError(f"it has {len(self.labels())} labels for {scores.shape[1]} classes")
        chosen = ops.gather(node.positions(np.array(self.labels(), np.int64)), ops.argmax(scores, 1))
        return cast(chosen, popxl.int64)

    def of_two(self, score: Tensor, opposite: Tensor) -> Tensor:
        """The scores of two classes from that of the second. The first's is `opposite`, unless it is transformed."""
        if self.post_transform.startswith("SOFTMAX"):
            raise ValueError("ONNX and onnxruntime disagree on the softmax of a single score")
        return _transformed(
            ops.concat([opposite if self.post_transform == "NONE" else -score, score], 1), self.post_transform
        )


@operator("ai.onnx.ml.LinearClassifier")
def _linear_classifier(
    node: Node,
    x: Tensor,
    *,
    classes: Classes,
    coefficients: list[float],
    intercepts: Floats = None,
    multi_class: int = 0,  # says how the model was fitted
) -> tuple[Tensor, Tensor]:
    scores = _linear(_rows(x), coefficients, intercepts)
    if scores.shape[1] > 1:
        return classes.winners(node, scores), _transformed(scores, classes.post_transform)
    return classes.winners(node, ops.concat([-scores, scores], 1)), classes.of_two(scores, 1 - scores)


class Machine(NamedTuple):
    """The attributes that the support vector machines share."""

    coefficients: list[float]
    rho: list[float]
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"] = "LINEAR"
    kernel_params: Floats = None
    support_vectors: Floats = None

    def kernel(self, rows: Tensor, count: int) -> Tensor:
        """The kernel of each sample with each of so many support vectors."""
        gamma, constant, degree = self.kernel_params or (0, 0, 0)
        vectors = self.support_vectors or []
        if self.kernel_type == "RBF":  # differences, since expanding the square would cancel
            apart = ops.unsqueeze(rows, 1) - scalar(np.reshape(vectors, (count, rows.shape[1])), rows)
            return ops.exp(ops.sumsquare(apart, 2) * -gamma)
        products = _linear(rows, vectors, None, count)
        if self.kernel_type == "LINEAR":
            return products
        shifted = products * gamma + constant
        return ops.tanh(shifted) if self.kernel_type == "SIGMOID" else ops.pow(shifted, int(degree))


@operator("ai.onnx.ml.SVMRegressor")
def _svm_regressor(
    node: Node,
    x: Tensor,
    *,
    machine: Machine,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Literal["NONE"] = "NONE",
) -> Tensor:
    features = machine.kernel(_rows(x), n_supports) if n_supports else _rows(x)
    y = _linear(features, machine.coefficients, machine.rho, 1)
    return ops.where(ops.greater(y, scalar(0, y)), scalar(1, y), scalar(-1, y)) if one_class else y


@operator("ai.onnx.ml.SVMClassifier")
def _svm_classifier(
    node: Node, x: Tensor, *, machine: Machine, classes: Classes, vectors_per_class: list[int]
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a score, which is a vote for the first if it is positive."""
    count, starts = len(classes.labels()), [0, *itertools.accumulate(vectors_per_class)]
    pairs = list(itertools.combinations(range(count), 2))
    duals = np.reshape(machine.coefficients, (count - 1, starts[-1]))
    weights = np.zeros((len(pairs), starts[-1]))
    firsts, seconds = np.eye(count)[np.transpose(pairs)]
    for row, (i, j) in zip(weights, pairs, strict=True):
        row[starts[i] : starts[i + 1]] = duals[j - 1, starts[i] : starts[i + 1]]
        row[starts[j] : starts[j + 1]] = duals[i, starts[j] : starts[j + 1]]
    scores = _linear(machine.kernel(_rows(x), starts[-1]), weights.ravel(), machine.rho, len(pairs))
    wins = ops.cast(ops.greater(scores, scalar(0, scores)), scores.dtype)
    votes = wins @ scalar(firsts - seconds, wins) + scalar(seconds.sum(0), wins)
    scores = classes.of_two(scores, -scores) if count == 2 else _transformed(scores, classes.post_transform)
    return classes.winners(node, votes), scores
