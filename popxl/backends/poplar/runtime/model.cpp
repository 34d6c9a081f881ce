// What the generated code builds its graph with.
#include "model.h"

#include <algorithm>
#include <gcl/TileAllocation.hpp>
#include <poplin/ConvPreplan.hpp>
#include <poplin/codelets.hpp>
#include <popnn/codelets.hpp>
#include <popops/codelets.hpp>
#include <set>
#include <stdexcept>

#include "tensors.h"

namespace popxl {

Tensor linear(Graph& graph, const Type& type, Shape shape, const char* name, unsigned firstTile) {
  Tensor t = graph.addVariable(type, std::vector<std::size_t>(shape), name);
  poputil::mapTensorLinearlyWithOffset(graph, t, firstTile % graph.getTarget().getNumTiles());
  return t;
}

Tensor fresh(Graph& graph, const Tensor& t, Sequence& prog, const char* name) {
  Tensor copy = linear(graph, t.elementType(), {t.numElements()}, name).reshape(t.shape());
  prog.add(Copy(t, copy, false, name));
  return copy;
}

Tensor repeated(Tensor t, Shape shape) {
  unsigned axis = 0;
  for (std::size_t size : shape) {
    if (t.dim(axis) != size) t = t.broadcast(size, axis);
    ++axis;
  }
  return t;
}

namespace {

// Splits the last axis of `t` into `count` windows of `length` elements that start `step` apart.
Tensor windows(const Tensor& t, std::size_t count, std::size_t step, std::size_t length) {
  const unsigned last = t.rank() - 1;
  auto window = [&](std::size_t i) { return t.slice(i * step, i * step + length, last).expand({last}); };
  if (count == 1) return window(0);
  std::vector<Tensor> parts;
  if (length <= step) {  // all but the last are the starts of whole rows
    std::vector<std::size_t> shape = t.shape();
    shape.back() = count - 1;
    shape.push_back(step);
    parts = {t.slice(0, (count - 1) * step, last).reshape(shape).slice(0, length, last + 1),
             window(count - 1)};
  } else {
    for (std::size_t i = 0; i < count; ++i) parts.push_back(window(i));
  }
  return poplar::concat(parts, last);
}

}  // namespace

Tensor strided(const Tensor& t, std::size_t offset, Shape shape,
               std::initializer_list<std::ptrdiff_t> strides) {
  const std::size_t* sizes = shape.begin();
  std::vector<std::ptrdiff_t> steps;
  std::size_t length = 1;
  for (std::ptrdiff_t stride : strides) {
    const std::size_t step = stride < 0 ? -stride : stride, reach = (sizes[steps.size()] - 1) * step;
    if (stride < 0) offset -= reach;
    length += reach;
    steps.push_back(step);
  }
  // Split the axes off from the one with the longest step, and then put them in their order.
  std::vector<unsigned> places(steps.size());
  Tensor view = t.flatten().slice(offset, offset + length, 0);
  for (unsigned place = 0; place < steps.size(); ++place) {
    const std::size_t axis = std::max_element(steps.begin(), steps.end()) - steps.begin();
    length -= (sizes[axis] - 1) * steps[axis];
    view = windows(view, sizes[axis], steps[axis], length);
    if (strides.begin()[axis] < 0) view = view.reverse(place);
    places[axis] = place;
    steps[axis] = -1;
  }
  return view.squeeze({steps.size()}).dimShuffle(places);
}

Tensor replicaIndex(Graph& graph) {
  Tensor index = graph.addReplicationIndexConstant();
  graph.setTileMapping(index, 0);
  return index.reshape({});
}

poplin::ConvParams windowed(poplin::ConvParams params, std::vector<unsigned> stride, std::vector<int> padding,
                            std::vector<unsigned> dilation) {
  auto amounts = [&](std::size_t first, int sign) {
    std::vector<unsigned> result;
    for (std::size_t i = 0; i < stride.size(); ++i) result.push_back(std::max(sign * padding[first + i], 0));
    return result;
  };
  params.inputTransform.paddingLower = amounts(0, 1);
  params.inputTransform.paddingUpper = amounts(stride.size(), 1);
  params.inputTransform.truncationLower = amounts(0, -1);
  params.inputTransform.truncationUpper = amounts(stride.size(), -1);
  params.outputTransform.stride = stride;
  params.kernelTransform.dilation = dilation;
  return params;
}

void preplan(poplin::PlanningCache* cache, std::initializer_list<PlannedMatMul> matmuls,
             std::initializer_list<PlannedConvolution> convolutions) {
  std::set<poplin::MatMulPlanParams> products;
  std::set<poplin::ConvPlanParams> windows;
  for (const PlannedMatMul& p : matmuls)
    products.emplace(&p.graph.getTarget(), poplin::MatMulParams{p.input, p.output, p.a, p.b}, &p.options);
  for (const PlannedConvolution& p : convolutions)
    windows.emplace(&p.graph.getTarget(), p.params, &p.options);
  poplin::preplan(windows, products, *cache);
}

Sequence only(const Call& call) {
  Sequence sequence;
  sequence.add(call);
  return sequence;
}

Model::Model(const poplar::Target& target, const Description& description)
    : stored(description.storage.size()),
      description_(description),
      target_(target),
      top_(target, poplar::replication_factor(description.replicas)),
      bodies_(description.graphs) {
  popops::addCodelets(top_);
  poplin::addCodelets(top_);
  popnn::addCodelets(top_);
  const unsigned tiles = target.getTilesPerIPU(), io = description.ioTiles;
  if (io >= tiles) throw std::runtime_error("numIOTiles must be below " + std::to_string(tiles));
  ipus_.reserve(description.ipusPerReplica);
  for (unsigned ipu = 0; ipu < description.ipusPerReplica; ++ipu) {
    (io ? ipus_ : compute_).push_back(top_.createVirtualGraph(ipu * tiles, (ipu + 1) * tiles));
    if (!io) continue;
    Graph& whole = ipus_.back();
    io_.push_back(whole.createVirtualGraph(gcl::perIPUTiles(top_, 0, io, true, true)));
    compute_.push_back(whole.createVirtualGraph(gcl::perIPUTiles(top_, io, tiles - io, true, true)));
  }
}

void Model::keep(std::size_t slot, const Tensor& t) {
  if (kept_.size() <= slot) kept_.resize(slot + 1);
  kept_[slot] = t;
}

Tensor Model::variable(unsigned storage, const Tensor& t) {
  stored.at(storage).upload = kConstants + 1 + variablePrograms_.size();
  transfer(variablePrograms_.emplace_back(), Fifo::kUpload, storage, 0, t, "upload");
  transfer(variablePrograms_.emplace_back(), Fifo::kDownload, storage, 0, t, "download");
  return t;
}

Tensor Model::nextConstant(const Tensor& t) {
  constantBytes = transfer(constants_, Fifo::kConstant, 0, constantBytes, t, "constants");
  return t;
}

void Model::load(Sequence& prog, unsigned input, const Tensor& t, const char* name) {
  transfer(prog, Fifo::kInput, input, 0, t, name);
}

void Model::store(Sequence& prog, unsigned output, const Tensor& t, const char* name) {
  transfer(prog, Fifo::kOutput, output, 0, t, name);
}

Sequence Model::hostCall(unsigned call, const std::vector<Tensor>& ts, const char* name) {
  Sequence prog;
  if (hostCallBytes.size() <= call) hostCallBytes.resize(call + 1);
  std::size_t& bytes = hostCallBytes[call];
  for (const Tensor& t : ts) bytes = transfer(prog, Fifo::kHostCall, call, bytes, t, name);
  return prog;
}

std::size_t Model::transfer(Sequence& prog, Fifo::Role role, unsigned number, std::size_t offset,
                            const Tensor& t, const char* name) {
  static const char* const kRoles[] = {"input", "output", "upload", "download", "constant", "call"};
  const bool toDevice = role == Fifo::kInput || role == Fifo::kUpload || role == Fifo::kConstant;
  const Type type = t.elementType();
  const std::size_t size = target_.getTypeSize(type), total = t.numElements();
  for (std::size_t start = 0, count = 0; start < total; start += count, offset += count * size) {
    count = std::min(total - start, description_.streamLimit / size);
    // Only the user's streams are used more than once.
    auto fifo = role != Fifo::kInput && role != Fifo::kOutput ? fifos.end() : fifos.begin();
    while (fifo != fifos.end() && (fifo->role != role || fifo->number != number || fifo->offset != offset))
      ++fifo;
    if (fifo == fifos.end()) {
      const std::string handle = kRoles[role] + std::to_string(number) + "+" + std::to_string(offset);
      const poplar::DataStream stream =
          toDevice ? top_.addHostToDeviceFIFO(handle, type, count, poplar::ReplicatedStreamMode::REPLICATE)
                   : top_.addDeviceToHostFIFO(handle, type, count);
      fifos.push_back({role, number, offset, count * size, handle, stream});
      fifo = fifos.end() - 1;
    }
    const Tensor piece = t.flatten().slice(start, start + count, 0);
    // Rearranging on the host spares the device a second copy of what moves only between runs.
    const bool onHost = role == Fifo::kUpload || role == Fifo::kDownload || role == Fifo::kConstant;
    prog.add(toDevice ? Copy(fifo->stream, piece, onHost, name) : Copy(piece, fifo->stream, onHost, name));
  }
  return offset;
}

const Model::Remote& Model::remote(Graph& graph, unsigned storage, const Tensor& t) {
  for (const Remote& known : remotes_) {
    if (known.storage == storage) return known;
  }
  const std::string& handle = stored.at(storage).remoteHandle = "remote" + std::to_string(storage);
  const std::size_t size = t.numElements(), rows = description_.storage[storage].rows;
  remotes_.push_back({storage, top_.addRemoteBuffer(handle, t.elementType(), size, rows, true, false),
                      linear(graph, t.elementType(), {size}, handle.c_str()),
                      linear(graph, UNSIGNED_INT, {1}, handle.c_str())});
  return remotes_.back();
}

Sequence Model::remoteLoad(Graph& graph, unsigned storage, const Tensor& row, const Tensor& t,
                           const char* name) {
  const Remote& r = remote(graph, storage, t);
  Sequence prog;
  prog.add(Copy(row, r.row, false, name));
  prog.add(Copy(r.buffer, r.staging, r.row, name));
  prog.add(Copy(r.staging, t.flatten(), false, name));
  return prog;
}

Sequence Model::remoteStore(Graph& graph, unsigned storage, const Tensor& row, const Tensor& t,
                            const char* name) {
  const Remote& r = remote(graph, storage, t);
  Sequence prog;
  prog.add(Copy(row, r.row, false, name));
  prog.add(Copy(t.flatten(), r.staging, false, name));
  prog.add(Copy(r.staging, r.buffer, r.row, name));
  return prog;
}

std::vector<poplar::program::Program> Model::programs() const {
  std::vector<poplar::program::Program> all = {bodies_.back(), constants_};
  for (const Sequence& program : variablePrograms_) all.push_back(program);
  return all;
}

}  // namespace popxl
