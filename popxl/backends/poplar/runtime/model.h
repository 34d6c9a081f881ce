// One replica's Poplar graph, with its connections to the host. The generated `build` fills it.
#pragma once

#include <cstddef>
#include <map>
#include <poplar/Graph.hpp>
#include <poplar/Program.hpp>
#include <poplar/Target.hpp>
#include <poplin/Convolution.hpp>
#include <string>
#include <vector>

namespace popxl {

// A variable, which has one row, or a remote buffer.
struct Storage {
  std::size_t rows, rowBytes;
};

struct Description {
  unsigned ipusPerReplica, replicas, ioTiles, graphs;
  std::size_t streamLimit;  // the most bytes that one Poplar stream may carry at once
  std::vector<std::size_t> inputBytes, outputBytes;
  std::vector<Storage> storage;
  std::map<std::string, std::string> engineOptions;  // those that `popxl_create` is given replace these
};

// A Poplar stream, which carries part of what the host sees as one block of bytes.
struct Fifo {
  enum Role { kInput, kOutput, kUpload, kDownload, kConstant, kHostCall };
  Role role;
  unsigned number;  // of the stream, the variable or the host call
  std::size_t offset, bytes;
  std::string handle;
  poplar::DataStream stream;
};

class Model {
 public:
  using Graph = poplar::Graph;
  using Sequence = poplar::program::Sequence;
  using Tensor = poplar::Tensor;

  // What the graph has for a Storage. One that no op uses has neither programs nor a buffer.
  struct Stored {
    unsigned upload = 0;  // the number of a variable's program. The next one downloads it
    std::string remoteHandle;
  };
  enum ProgramNumber : unsigned { kMain, kConstants };

  Model(const poplar::Target& target, const Description& description);

  Graph& top() { return top_; }
  Graph& compute(unsigned ipu) { return compute_.at(ipu); }
  Graph& io(unsigned ipu) { return io_.at(ipu); }
  Sequence& body(unsigned graph) { return bodies_.at(graph); }
  poplin::PlanningCache* plans() { return &plans_; }

  // Hand tensors from one part of the generated code to later ones.
  void keep(std::size_t slot, const Tensor& t);
  Tensor kept(std::size_t slot) const { return kept_.at(slot); }

  // Let the host write and read `t`, and return it.
  Tensor variable(unsigned storage, const Tensor& t);
  // Fill `t` with the next bytes of the constants when the program is loaded, and return it.
  Tensor nextConstant(const Tensor& t);

  void load(Sequence& prog, unsigned input, const Tensor& t, const char* name);
  void store(Sequence& prog, unsigned output, const Tensor& t, const char* name);
  Sequence hostCall(unsigned call, const std::vector<Tensor>& ts, const char* name);
  Sequence remoteLoad(Graph& graph, unsigned storage, const Tensor& row, const Tensor& t, const char* name);
  Sequence remoteStore(Graph& graph, unsigned storage, const Tensor& row, const Tensor& t, const char* name);

  // For the engine, once the graph is built.
  std::vector<poplar::program::Program> programs() const;
  std::vector<Fifo> fifos;
  std::vector<Stored> stored;
  std::vector<std::size_t> hostCallBytes;
  std::size_t constantBytes = 0;

 private:
  // All transfers of a remote buffer pass through one tensor.
  struct Remote {
    unsigned storage;
    poplar::RemoteBuffer buffer;
    Tensor staging, row;
  };

  // Copies `t` to or from the bytes at `offset` of the host's block, and returns where they end.
  std::size_t transfer(Sequence& prog, Fifo::Role role, unsigned number, std::size_t offset, const Tensor& t,
                       const char* name);
  const Remote& remote(Graph& graph, unsigned storage, const Tensor& t);

  const Description& description_;
  const poplar::Target& target_;
  Graph top_;
  std::vector<Graph> ipus_, compute_, io_;
  std::vector<Sequence> bodies_, variablePrograms_;
  Sequence constants_;
  std::vector<Tensor> kept_;
  std::vector<Remote> remotes_;
  poplin::PlanningCache plans_;
};

// The generated code defines these two.
Description describe();
void build(Model& m);

}  // namespace popxl
