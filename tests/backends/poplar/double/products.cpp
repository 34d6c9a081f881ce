// Matmuls, convolutions and pools, as plain loops in double precision.
#include "internal.h"

namespace mock {

using poplin::Conv;

// Checks the options, and returns them as one text.
static std::string planning(const Op& op, const Type& type, Options options, bool isConvolution) {
  static const std::set<std::string> passes = {"NONE", "INFERENCE_FWD", "TRAINING_FWD", "TRAINING_BWD",
                                               "TRAINING_WU"};
  static const std::set<std::string> flags = {"use128BitConvUnitLoad", "enableMultiStageReduce",
                                              "enableFastReduce", "remapOutputTensor",
                                              "disableSRForAMPVertices"};
  const bool isFloat8 = type == QUARTER && op.graph.getTarget().version == 21;
  op.require(type == HALF || type == FLOAT || isFloat8,
             "it takes only the types half and float, and on ipu21 quarter");
  if (isFloat8) record("float8 product");
  std::map<std::string, std::string> sorted;
  if (options.entries) sorted.insert(options.entries->begin(), options.entries->end());
  std::string all = type.name;
  for (const auto& [key, value] : sorted) {
    const bool isOwnFlag = isConvolution ? key == "enableConvDithering"
                                         : key == "inputRHSIsPreArranged" || key == "gatherOutput";
    bool isGood = (flags.count(key) || isOwnFlag) && (value == "true" || value == "false");
    if (key == "partialsType" ||
        (isConvolution && (key == "partialsType.interTile" || key == "partialsType.interIPU")))
      isGood = value == "float" || (value == "half" && type != FLOAT);
    if (key == (isConvolution ? "pass" : "fullyConnectedPass")) isGood = passes.count(value);
    if (key == "pass" && isConvolution && !isGood)
      isGood = value == "NONE_MATMUL" ||
               (!value.find("FC_") && value != "FC_NONE" && passes.count(value.substr(3)));
    if (key == "availableMemoryProportion") {
      char* end;
      const double share = std::strtod(value.c_str(), &end);
      isGood = !*end && share >= 0 && share <= 1;
    }
    op.require(isGood, ("bad option " + key + "=" + value).c_str());
    all += " " + key + "=" + value;
  }
  return all;
}

static bool canGive(const Type& in, const Type& out) {
  return in == QUARTER ? out == HALF : out == FLOAT || out == in;
}

// The name of a matmul's plan.
static std::string planOf(const Op& op, const poplin::MatMulParams& p, Options options) {
  const Sizes &a = p.aShape, &b = p.bShape;
  op.require(a.size() == 3 && b.size() == 3 && a[0] == b[0] && a[2] == b[1],
             "it needs [G, M, K] and [G, K, N]");
  op.require(canGive(p.inputType, p.outputType), "it cannot give that type");
  return text(a) + text(b) + p.outputType.name + " of " + planning(op, p.inputType, options, false);
}

static std::string geometry(Conv p) {
  std::string all =
      p.type.name + text({p.batch, p.inChannels, p.outChannels, p.groups}) + text(p.field) + text(p.kernel);
  const auto& in = p.inputTransform;
  const auto& out = p.outputTransform;
  for (const auto& list : {in.truncationLower, in.truncationUpper, in.dilation, in.paddingLower,
                           in.paddingUpper, p.kernelTransform.dilation, out.truncationLower,
                           out.truncationUpper, out.stride, out.paddingLower, out.paddingUpper})
    all += text(Sizes(list.begin(), list.end()));
  return all;
}

static std::string planOf(const Op& op, Conv p, Options options) {
  op.require(canGive(p.type, p.outType), "it cannot give that type");
  return geometry(p) + planning(op, p.type, options, true);
}

static Tensor create(const Op& op, const Type& type, const Sizes& shape, const std::string& plan) {
  return op.result(type, shape, planned(op.graph, type, product(shape), plan));
}

// A product takes its operands in the layouts of its plan, which may have been made ahead.
static void follow(const Op& op, const std::string& plan, T first, T second, poplin::PlanningCache* cache) {
  if (!cache || cache->known.insert(plan).second) op.graph.state->root->notes.push_back("planned " + op.name);
  op.wants(first, planned(op.graph, first.elementType(), first.numElements(), "first " + plan));
  op.wants(second, planned(op.graph, first.elementType(), second.numElements(), "second " + plan));
}

// The bytes that a tile works in, if the product is cut into the blocks that need the fewest. Blocks that
// exceed the memory proportion are done in several turns.
static std::size_t workingBytes(const Graph& graph, T a, T b, Options options) {
  const std::size_t groups = a.dim(0), rows = a.dim(1), inner = a.dim(2), columns = b.dim(2);
  auto part = [](std::size_t size, std::size_t parts) { return (size + parts - 1) / parts; };
  const std::size_t all = graph.state->tiles.size(), tiles = std::max<std::size_t>(all / groups, 1);
  const std::size_t item = a.elementType().size,
                    partial = option(options, "partialsType", "") == "half" ? 2 : 4;
  std::size_t least = SIZE_MAX;
  for (std::size_t m = 1; m <= std::min(rows, tiles); m *= 2) {
    for (std::size_t k = 1; k <= std::min(inner, tiles / m); k *= 2) {
      const std::size_t n = std::min(columns, tiles / m / k), height = part(rows, m),
                        width = part(columns, n);
      const std::size_t shared = (n > 1) * height + (m > 1) * width;  // a block that one tile reads stays put
      least =
          std::min(least, part(groups, all) * (shared * part(inner, k) * item + height * width * partial));
    }
  }
  const std::size_t most = std::stod(option(options, "availableMemoryProportion", "0.6")) * kTileBytes;
  return least / part(least, std::max<std::size_t>(most, 1));
}

// An input position that a kernel position brings to an output position. Each is row-major in its field.
struct Tap {
  std::size_t in, kernel, out;
};

struct Window {
  Sizes outField;
  std::vector<Tap> taps;
};

// The positions of an input axis after its transform, with -1 for the zeros that were put in.
static std::vector<long> transformedInput(Conv p, std::size_t axis) {
  const auto& t = p.inputTransform;
  require(t.truncationLower.at(axis) + t.truncationUpper.at(axis) < p.field[axis],
          "all the input is truncated");
  std::vector<long> line(t.paddingLower.at(axis), -1);
  for (std::size_t i = t.truncationLower[axis]; i < p.field[axis] - t.truncationUpper[axis]; ++i) {
    if (i > t.truncationLower[axis]) line.resize(line.size() + t.dilation.at(axis) - 1, -1);
    line.push_back(i);
  }
  line.resize(line.size() + t.paddingUpper.at(axis), -1);
  return line;
}

static std::size_t span(Conv p, std::size_t axis) {
  return (p.kernel[axis] - 1) * p.kernelTransform.dilation.at(axis) + 1;
}

static Window windowOf(Conv p) {
  Window window = {{}, {{0, 0, 0}}};
  const auto& t = p.outputTransform;
  for (std::size_t axis = 0; axis < p.field.size(); ++axis) {
    const std::vector<long> line = transformedInput(p, axis);
    std::vector<Tap> own, taps;
    std::size_t out = t.paddingLower.at(axis);
    const std::size_t reach = span(p, axis) + t.truncationUpper.at(axis);
    for (std::size_t at = t.truncationLower.at(axis); at + reach <= line.size();
         at += t.stride.at(axis), ++out) {
      for (std::size_t k = 0; k < p.kernel[axis]; ++k) {
        const long in = line[at + k * p.kernelTransform.dilation[axis]];
        if (in >= 0) own.push_back({std::size_t(in), k, out});
      }
    }
    window.outField.push_back(out += t.paddingUpper.at(axis));
    for (const Tap& a : window.taps) {
      for (const Tap& b : own) {
        taps.push_back(
            {a.in * p.field[axis] + b.in, a.kernel * p.kernel[axis] + b.kernel, a.out * out + b.out});
      }
    }
    window.taps = taps;
  }
  return window;
}

static Sizes joined(Sizes front, const Sizes& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

static Sizes inputShape(Conv p) { return joined({p.batch, p.groups * p.inChannels}, p.field); }
static Sizes outputShape(Conv p) { return joined({p.batch, p.groups * p.outChannels}, windowOf(p).outField); }
static Sizes weightShape(Conv p) { return joined({p.groups, p.outChannels, p.inChannels}, p.kernel); }

// Adds each product to the output, or to the weights if `intoWeights`.
static void convolve(Conv p, const Numbers& in, Numbers& weights, Numbers& out, bool intoWeights) {
  const Window window = windowOf(p);
  const Tap *first = window.taps.data(), *end = first + window.taps.size();
  const std::size_t inSize = product(p.field), kernelSize = product(p.kernel),
                    outSize = product(window.outField);
  for (std::size_t image = 0; image < p.batch * p.groups; ++image) {
    for (std::size_t o = 0; o < p.outChannels; ++o) {
      for (std::size_t i = 0; i < p.inChannels; ++i) {
        const double* x = &in[(image * p.inChannels + i) * inSize];
        double* w = &weights[((image % p.groups * p.outChannels + o) * p.inChannels + i) * kernelSize];
        double* y = &out[(image * p.outChannels + o) * outSize];
        for (const Tap* tap = first; tap < end; ++tap) {
          intoWeights ? w[tap->kernel] += x[tap->in] * y[tap->out]
                      : y[tap->out] += x[tap->in] * w[tap->kernel];
        }
      }
    }
  }
}

// Calls `visit(in, out, count)` for each element of each window, which holds `count` that are not padding.
static void eachPooled(Conv p, const std::function<void(std::size_t, std::size_t, double)>& visit) {
  const Window window = windowOf(p);
  Numbers counts(product(window.outField));
  for (const Tap& tap : window.taps) ++counts[tap.out];
  require(!std::count(counts.begin(), counts.end(), 0), "a window holds only padding");
  for (std::size_t plane = 0, size = product(p.field); plane < p.batch * p.groups; ++plane) {
    for (const Tap& tap : window.taps)
      visit(plane * size + tap.in, plane * counts.size() + tap.out, counts[tap.out]);
  }
}

}  // namespace mock

namespace poplin {

bool MatMulParams::operator<(const MatMulParams& other) const {
  return std::tie(aShape, bShape, inputType.size, outputType.size) <
         std::tie(other.aShape, other.bShape, other.inputType.size, other.outputType.size);
}
bool ConvParams::operator<(const ConvParams& other) const { return geometry(*this) < geometry(other); }

void preplan(const std::set<ConvPlanParams>& convolutions, const std::set<MatMulPlanParams>& matmuls,
             PlanningCache& cache) {
  if (convolutions.empty() && matmuls.empty()) return;
  const Target* any = matmuls.empty() ? std::get<0>(*convolutions.begin()) : std::get<0>(*matmuls.begin());
  Graph graph(*any, replication_factor(1));
  const Op op(graph, nullptr, "preplan", "");
  for (const auto& [target, params, options] : convolutions) cache.known.insert(planOf(op, params, *options));
  for (const auto& [target, params, options] : matmuls) cache.known.insert(planOf(op, params, *options));
}

Tensor matMulGrouped(Graph& graph, T a, T b, Prog prog, const Type& outType, Debug debug, Options options,
                     PlanningCache* cache) {
  const Op op(graph, "poplin", "matMulGrouped", debug);
  op.reads(a);
  op.reads(b, {a.elementType()});
  const std::string plan = planOf(op, {a.elementType(), outType, a.shape(), b.shape()}, options);
  follow(op, plan, a, b, cache);
  const std::size_t groups = a.dim(0), rows = a.dim(1), inner = a.dim(2), columns = b.dim(2);
  const Tensor out = create(op, outType, {groups, rows, columns}, plan);
  const std::size_t working = workingBytes(graph, a, b, options);
  for (const auto& share : of(out).variables[0]->mapping->shares) op.uses.scratch[share.first] += working;
  op.add(prog, [=](Memory& memory) {
    const Numbers left = memory.numbers(a), right = memory.numbers(b);
    Numbers sums(out.numElements());
    for (std::size_t row = 0; row < groups * rows; ++row) {
      for (std::size_t k = 0; k < inner; ++k) {
        const double factor = left[row * inner + k], *from = &right[(row / rows * inner + k) * columns];
        for (double *to = &sums[row * columns], *end = to + columns; to < end; ++to) *to += factor * *from++;
      }
    }
    memory.set(out, sums);
  });
  return out;
}

Tensor createMatMulGroupedInputLHS(Graph& graph, const Type& type, const Type& outType, const Sizes& a,
                                   const Sizes& b, Debug debug, Options options, PlanningCache*) {
  const Op op(graph, nullptr, "createMatMulGroupedInputLHS", debug);
  return create(op, type, a, "first " + planOf(op, {type, outType, a, b}, options));
}

Tensor createMatMulGroupedInputRHS(Graph& graph, const Type& type, const Type& outType, const Sizes& a,
                                   const Sizes& b, Debug debug, Options options, PlanningCache*) {
  const Op op(graph, nullptr, "createMatMulGroupedInputRHS", debug);
  return create(op, type, b, "second " + planOf(op, {type, outType, a, b}, options));
}

ConvParams::ConvParams(Type type, std::size_t batch, Sizes field, Sizes kernel, std::size_t inChannels,
                       std::size_t outChannels, std::size_t groups)
    : type(type),
      batch(batch),
      inChannels(inChannels),
      outChannels(outChannels),
      groups(groups),
      field(field),
      kernel(kernel) {
  require(field.size() == kernel.size(), "the field and the kernel differ in rank");
  const PerAxis zeros(field.size(), 0), ones(field.size(), 1);
  inputTransform = {zeros, zeros, ones, zeros, zeros};
  kernelTransform = {ones};
  outputTransform = {zeros, zeros, ones, zeros, zeros};
}
ConvParams::ConvParams(Type type, Type out, std::size_t batch, Sizes field, Sizes kernel,
                       std::size_t inChannels, std::size_t outChannels, std::size_t groups)
    : ConvParams(type, batch, field, kernel, inChannels, outChannels, groups) {
  outType = out;
}
ConvParams::ConvParams(const ConvParams&) = default;
ConvParams::~ConvParams() = default;

ConvParams getGradientParams(Conv p) {
  ConvParams g(p.type, p.outType, p.batch, windowOf(p).outField, p.kernel, p.outChannels, p.inChannels,
               p.groups);
  g.kernelTransform = p.kernelTransform;
  g.inputTransform.dilation = p.outputTransform.stride;
  for (std::size_t axis = 0; axis < p.field.size(); ++axis) {
    const std::size_t unreached =
        (transformedInput(p, axis).size() - span(p, axis)) % p.outputTransform.stride[axis];
    g.inputTransform.paddingLower[axis] = span(p, axis) - 1;
    g.inputTransform.paddingUpper[axis] = span(p, axis) - 1 + unreached;
  }
  const auto& in = p.inputTransform;
  g.outputTransform = {in.paddingLower, in.paddingUpper, in.dilation, in.truncationLower, in.truncationUpper};
  return g;
}

Tensor createInput(Graph& graph, Conv p, Debug debug, Options options, PlanningCache*) {
  const Op op(graph, nullptr, "createInput", debug);
  return create(op, p.type, inputShape(p), "first " + planOf(op, p, options));
}

Tensor createWeights(Graph& graph, Conv p, Debug debug, Options options, PlanningCache*) {
  const Op op(graph, nullptr, "createWeights", debug);
  return create(op, p.type, weightShape(p), "second " + planOf(op, p, options));
}

Tensor convolution(Graph& graph, T in, T given, Conv p, bool transposeAndFlipWeights, Prog prog, Debug debug,
                   Options options, PlanningCache* cache) {
  const Op op(graph, "poplin", "convolution", debug);
  const std::string plan = planOf(op, p, options);
  for (std::size_t axis = 0; axis < p.field.size(); ++axis)
    op.require(transformedInput(p, axis).size() >= span(p, axis),
               "the padded input is smaller than the kernel");
  Tensor weights = given;
  if (transposeAndFlipWeights) {
    std::vector<unsigned> order = {0, 2, 1};
    for (; order.size() < weights.rank(); order.push_back(order.size()))
      weights = weights.reverse(order.size());
    weights = weights.dimShuffle(order);
  }
  op.reads(in, p.type, inputShape(p));
  op.reads(weights, p.type, weightShape(p));
  follow(op, plan, in, weights, cache);
  const Tensor out = create(op, p.outType, outputShape(p), plan);
  op.add(prog, [=](Memory& memory) {
    Numbers kernel = memory.numbers(weights), sums(out.numElements());
    convolve(p, memory.numbers(in), kernel, sums, false);
    memory.set(out, sums);
  });
  return out;
}

Tensor calculateWeightDeltas(Graph& graph, T outGrad, T in, Conv p, Prog prog, Debug debug, Options options,
                             PlanningCache*) {
  const Op op(graph, "poplin", "calculateWeightDeltas", debug);
  const std::string plan = planOf(op, p, options);
  op.reads(in, p.type, inputShape(p));
  op.reads(outGrad, p.type, outputShape(p));
  const Tensor deltas = create(op, p.type, weightShape(p), plan);
  op.add(prog, [=](Memory& memory) {
    Numbers sums(deltas.numElements()), gradient = memory.numbers(outGrad);
    convolve(p, memory.numbers(in), sums, gradient, true);
    memory.set(deltas, sums);
  });
  return deltas;
}

}  // namespace poplin

namespace popnn::pooling {

PoolParams::PoolParams(PoolingType kind, Sizes field, Sizes kernel, std::vector<unsigned> stride,
                       std::vector<int> padLower, std::vector<int> padUpper, std::size_t channels,
                       std::size_t batch, Type type)
    : kind(kind), window(type, batch, field, kernel, 1, 1, channels) {
  require(type.kind == 'f', "pooling takes only the types half and float");
  window.outputTransform.stride = stride;
  window.inputTransform.paddingLower.assign(padLower.begin(), padLower.end());
  window.inputTransform.paddingUpper.assign(padUpper.begin(), padUpper.end());
}

Tensor pool(Graph& graph, const PoolParams& p, T in, Prog prog, Debug debug, Options) {
  const Op op(graph, "popnn", "pool", debug);
  op.reads(in, p.window.type, inputShape(p.window));
  const Tensor out = op.result(p.window.type, outputShape(p.window));
  op.add(prog, [=](Memory& memory) {
    const Numbers x = memory.numbers(in);
    // A window on the whole field becomes a reduction.
    const bool startsFinite = p.window.type == HALF || p.window.kernel == p.window.field;
    const double lowest = startsFinite ? -largestFinite(p.window.type) : -INFINITY;
    Numbers y(out.numElements(), p.kind == PoolingType::MAX ? lowest : 0);
    eachPooled(p.window, [&](std::size_t i, std::size_t o, double count) {
      y[o] = p.kind == PoolingType::MAX ? std::fmax(y[o], x[i]) : y[o] + x[i] / count;
    });
    memory.set(out, y);
  });
  return out;
}

Tensor poolInputGradient(Graph& graph, const PoolParams& p, T in, T pooled, T pooledGradient, bool isScaled,
                         Prog prog, Debug debug, Options) {
  const Op op(graph, "popnn", "poolInputGradient", debug);
  op.require(!isScaled, "the double does not share a gradient among ties");
  op.reads(in, p.window.type, inputShape(p.window));
  for (T t : {pooled, pooledGradient}) op.reads(t, p.window.type, outputShape(p.window));
  const Tensor out = op.result(p.window.type, in.shape());
  op.add(prog, [=](Memory& memory) {
    const bool isMax = p.kind == PoolingType::MAX;
    const Numbers x = isMax ? memory.numbers(in) : Numbers(), y = memory.numbers(pooled);
    const Numbers dy = memory.numbers(pooledGradient);
    Numbers dx(out.numElements());
    eachPooled(p.window, [&](std::size_t i, std::size_t o, double count) {
      dx[i] += !isMax ? dy[o] / count : x[i] == y[o] ? dy[o] : 0;
    });
    memory.set(out, dx);
  });
  return out;
}

}  // namespace popnn::pooling
