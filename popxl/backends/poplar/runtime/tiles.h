// Tensors with each row on a chosen tile, and compute sets with a vertex for each row.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "tensors.h"

namespace popxl {

// Numbers of tiles or of rows.
using Table = std::vector<unsigned>;

struct Series {
  int first, count, step;
};

inline Table joined(std::initializer_list<Series> parts) {
  Table table;
  for (const Series& part : parts) {
    for (int i = 0; i < part.count; ++i) table.push_back(part.first + i * part.step);
  }
  return table;
}

// Part `row` of `rows` equal parts of a tensor, as a vector.
inline Tensor rowOf(const Tensor& t, std::size_t row, std::size_t rows) {
  const std::size_t size = t.numElements() / rows;
  return t.flatten().slice(row * size, (row + 1) * size, 0);
}

// A variable whose row i is on `tiles[i]`.
inline Tensor onTiles(Graph& graph, const Type& type, Shape shape, const Table& tiles, const char* name) {
  const Tensor t = graph.addVariable(type, std::vector<std::size_t>(shape), name);
  const unsigned count = graph.getTarget().getNumTiles();
  for (std::size_t row = 0; row < tiles.size(); ++row) {
    if (tiles[row] >= count) {
      throw std::runtime_error(std::string(name) + " uses tile " + std::to_string(tiles[row]) +
                               ", but this target's IPUs have only " + std::to_string(count) +
                               " compute tiles");
    }
    graph.setTileMapping(rowOf(t, row, tiles.size()), tiles[row]);
  }
  return t;
}

// A view whose row i is row `sources[i]` of `t`.
inline Tensor rowsAt(const Tensor& t, const Table& sources) {
  std::vector<Tensor> rows;
  for (unsigned source : sources) rows.push_back(t.slice(source, source + 1, 0));
  return poplar::concat(rows, 0);
}

// The text of codelets.cc, which the generated code embeds so that the library needs no file when it runs.
extern "C" __attribute__((visibility("hidden"))) const char popxl_codelets[];

inline void addVertexClasses(Graph& graph) {
  std::stringstream stream(popxl_codelets);
  graph.addCodelets(stream, "-O2");
}

struct Field {
  const char* name;
  Tensor rows;
};

// Runs a vertex on each of the tiles, with its row of each field. Only Poplar's IPU Model reads `cycles`.
inline void computeSet(Graph& graph, Sequence& prog, const char* vertexClass, const Table& tiles,
                       std::initializer_list<Field> fields, std::uint64_t cycles, const char* name) {
  const poplar::ComputeSet set = graph.addComputeSet(name);
  for (std::size_t row = 0; row < tiles.size(); ++row) {
    const poplar::VertexRef vertex = graph.addVertex(set, vertexClass);
    for (const Field& field : fields) graph.connect(vertex[field.name], rowOf(field.rows, row, tiles.size()));
    graph.setTileMapping(vertex, tiles[row]);
    graph.setPerfEstimate(vertex, cycles);
  }
  prog.add(poplar::program::Execute(set, name));
}

}  // namespace popxl
