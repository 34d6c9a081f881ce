// Non-linearities and group norm, from their formulas in double precision.
#include "internal.h"

namespace mock {

// Replaces each row of the last axis by a function of it, and of the same row of `other`.
static Tensor byRows(const Op& op, T t, T other, Prog prog,
                     std::function<void(Numbers&, const double*)> update) {
  op.reads(t, {FLOAT, HALF});
  op.reads(other, t.elementType(), t.shape());
  const Tensor out = op.result(t.elementType(), t.shape());
  op.add(prog, [=](Memory& memory) {
    const Numbers x = memory.numbers(t), y = memory.numbers(other);
    const std::size_t length = t.rank() ? t.dim(t.rank() - 1) : 1;
    Numbers all;
    for (std::size_t start = 0; start < x.size(); start += length) {
      Numbers row(x.begin() + start, x.begin() + start + length);
      update(row, &y[start]);
      all.insert(all.end(), row.begin(), row.end());
    }
    memory.set(out, all);
  });
  return out;
}

static void toLogSoftmax(Numbers& row, const Type& type) {
  const double peak = std::max(*std::max_element(row.begin(), row.end()), -largestFinite(type));
  double total = 0;
  for (double x : row) total += std::exp(x - peak);
  for (double& x : row) x = x - peak - std::log(total);
}

static const double kGeluScale = std::sqrt(2 / M_PI), kGeluCubic = 0.044715;
static double geluTanh(double x) { return std::tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }

// Where each element of [N, C, ...] finds its statistics and its parameters.
class Groups {
 public:
  Groups(const Op& op, T acts, std::size_t groups, Options options)
      : count(acts.dim(0) * groups),
        size(acts.numElements() / count),
        groups_(groups),
        channels_(acts.dim(1)),
        field_(acts.numElements() / acts.dim(0) / channels_),
        isStrided_(option(options, "groupNormStridedChannelGrouping", "false") == "true") {
    op.reads(acts, {FLOAT, HALF});
    op.accepts(options, {"groupNormStridedChannelGrouping=true", "groupNormStridedChannelGrouping=false"});
    op.require(channels_ % groups == 0, "the groups do not divide the channels");
  }
  std::size_t channel(std::size_t i) const { return i / field_ % channels_; }
  std::size_t operator()(std::size_t i) const {
    return i / field_ / channels_ * groups_ +
           (isStrided_ ? channel(i) % groups_ : channel(i) / (channels_ / groups_));
  }
  Numbers means(const Numbers& x) const {
    Numbers result(count);
    for (std::size_t i = 0; i < x.size(); ++i) result[(*this)(i)] += x[i];
    for (double& total : result) total /= size;
    return result;
  }

  const std::size_t count, size;

 private:
  const std::size_t groups_, channels_, field_;
  const bool isStrided_;
};

}  // namespace mock

namespace popnn {

Tensor nonLinearity(Graph& graph, NonLinearityType kind, Tensor t, Prog prog, Debug debug) {
  return byRows(Op(graph, "popnn", "nonLinearity", debug), t, t, prog, [=](Numbers& row, const double*) {
    if (kind == NonLinearityType::SOFTMAX_STABLE) toLogSoftmax(row, t.elementType());
    for (double& x : row) {
      if (kind == NonLinearityType::SOFTMAX_STABLE) x = std::exp(x);
      if (kind == NonLinearityType::GELU) x *= (1 + geluTanh(x)) / 2;
      if (kind == NonLinearityType::SWISH) x /= 1 + std::exp(-x);
    }
  });
}

Tensor nonLinearityInputGradient(Graph& graph, NonLinearityType kind, Tensor act, Tensor outGradient,
                                 Prog prog, Debug debug) {
  const Op op(graph, "popnn", "nonLinearityInputGradient", debug);
  const bool isGelu = kind == NonLinearityType::GELU;
  op.require(isGelu || (kind == NonLinearityType::SOFTMAX_STABLE && act.rank() >= 2),
             "it has no such gradient");
  return byRows(op, act, outGradient, prog, [=](Numbers& row, const double* dy) {
    double weighted = 0;
    for (std::size_t i = 0; i < row.size(); ++i) weighted += row[i] * dy[i];
    for (double& x : row) {
      const double t = geluTanh(x), inner = kGeluScale * (1 + 3 * kGeluCubic * x * x);
      x = isGelu ? *dy * (1 + t + x * (1 - t * t) * inner) / 2 : x * (*dy - weighted);
      ++dy;
    }
  });
}

Tensor logSoftmax(Graph& graph, Tensor t, Prog prog, Debug debug) {
  return byRows(Op(graph, "popnn", "logSoftmax", debug), t, t, prog,
                [=](Numbers& row, const double*) { toLogSoftmax(row, t.elementType()); });
}

namespace gn {

Pair groupNormStatistics(Graph& graph, T acts, float eps, Prog prog, unsigned count, bool unbiased, bool,
                         const Type&, Debug debug, Options options) {
  const Op op(graph, "popnn", "groupNormStatistics", debug);
  const Groups groups(op, acts, count, options);
  op.require(!unbiased, "the double has only the biased variance");
  const Tensor mean = op.result(acts.elementType(), {groups.count}),
               scale = op.result(acts.elementType(), {groups.count});
  op.add(prog, [=](Memory& memory) {
    Numbers x = memory.numbers(acts);
    const Numbers means = groups.means(x);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::pow(x[i] - means[groups(i)], 2);
    Numbers scales = groups.means(x);
    for (double& variance : scales) variance = 1 / std::sqrt(variance + eps);
    memory.set(mean, means);
    memory.set(scale, scales);
  });
  return {mean, scale};
}

Tensor groupNormWhiten(Graph& graph, T acts, T mean, T invStdDev, Prog prog, Debug debug, Options options) {
  const Op op(graph, "popnn", "groupNormWhiten", debug);
  const Groups groups(op, acts, mean.numElements() / acts.dim(0), options);
  for (T t : {mean, invStdDev}) op.reads(t, acts.elementType(), {groups.count});
  const Tensor out = op.result(acts.elementType(), acts.shape());
  op.add(prog, [=](Memory& memory) {
    Numbers x = memory.numbers(acts);
    const Numbers means = memory.numbers(mean), scales = memory.numbers(invStdDev);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = (x[i] - means[groups(i)]) * scales[groups(i)];
    memory.set(out, x);
  });
  return out;
}

Pair groupNormalise(Graph& graph, T acts, T gamma, T beta, T mean, T invStdDev, Prog prog, Debug debug,
                    Options options) {
  const Op op(graph, "popnn", "groupNormalise", debug);
  const Groups groups(op, acts, 1, options);
  for (T t : {gamma, beta}) op.reads(t, acts.elementType(), {acts.dim(1)});
  const Tensor whitened = groupNormWhiten(graph, acts, mean, invStdDev, prog, debug, options);
  const Tensor out = op.result(acts.elementType(), acts.shape());
  op.add(prog, [=](Memory& memory) {
    Numbers z = memory.numbers(whitened);
    const Numbers scales = memory.numbers(gamma), shifts = memory.numbers(beta);
    for (std::size_t i = 0; i < z.size(); ++i)
      z[i] = z[i] * scales[groups.channel(i)] + shifts[groups.channel(i)];
    memory.set(out, z);
  });
  return {out, whitened};
}

Tensor groupNormGradients(Graph& graph, T whitened, T outGrad, T invStdDev, T gamma, Prog prog, const Type&,
                          Debug debug, Options options) {
  const Op op(graph, "popnn", "groupNormGradients", debug);
  const Groups groups(op, whitened, invStdDev.numElements() / whitened.dim(0), options);
  const Type type = whitened.elementType();
  op.reads(outGrad, type, whitened.shape());
  op.reads(invStdDev, type, {groups.count});
  op.reads(gamma, type, {whitened.dim(1)});
  const Tensor out = op.result(type, whitened.shape());
  op.add(prog, [=](Memory& memory) {
    const Numbers z = memory.numbers(whitened), scales = memory.numbers(invStdDev),
                  weights = memory.numbers(gamma);
    Numbers dz = memory.numbers(outGrad), along(z.size());
    for (std::size_t i = 0; i < z.size(); ++i) along[i] = z[i] * (dz[i] *= weights[groups.channel(i)]);
    const Numbers shift = groups.means(dz), stretch = groups.means(along);
    for (std::size_t i = 0; i < z.size(); ++i) {
      dz[i] = (dz[i] - shift[groups(i)] - z[i] * stretch[groups(i)]) * scales[groups(i)];
    }
    memory.set(out, dz);
  });
  return out;
}

Pair groupNormParamGradients(Graph& graph, T whitened, T outGrad, Prog prog, const Type&, Debug debug,
                             Options options) {
  const Op op(graph, "popnn", "groupNormParamGradients", debug);
  const Groups groups(op, whitened, 1, options);
  const Type type = whitened.elementType();
  op.reads(outGrad, type, whitened.shape());
  const Tensor gamma = op.result(type, {whitened.dim(1)}), beta = op.result(type, {whitened.dim(1)});
  op.add(prog, [=](Memory& memory) {
    const Numbers z = memory.numbers(whitened), dy = memory.numbers(outGrad);
    Numbers scales(whitened.dim(1)), shifts(whitened.dim(1));
    for (std::size_t i = 0; i < z.size(); ++i)
      scales[groups.channel(i)] += z[i] * dy[i], shifts[groups.channel(i)] += dy[i];
    memory.set(gamma, scales);
    memory.set(beta, shifts);
  });
  return {gamma, beta};
}

}  // namespace gn
}  // namespace popnn
