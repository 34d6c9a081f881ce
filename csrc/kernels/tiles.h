// Cuts a strided index space into two-dimensional tiles, and shares them among threads.
#pragma once

#include "kernels/strided.h"
#include "runtime/cancellation.h"
#include "runtime/thread_pool.h"

namespace popxl {

// A task of this many cheap elements takes a few microseconds, several times the cost of handing it over.
inline constexpr int64_t kTaskElements = 16 * 1024;

// An axis, and how many of its positions go in one tile.
struct TiledAxis {
  Axis axis;
  int64_t per_tile;
};

template <size_t N>
struct Tile {
  std::array<int64_t, N> offsets;
  int64_t rows;
  int64_t columns;
};

template <size_t N>
class Tiles {
 public:
  static TiledAxis single_row() { return {{1, Dims(N, 0)}, 1}; }

  Tiles() = default;

  // `cost` is the work at one position, in cheap elements. Tiles that may write to the same address are not
  // `independent`, and are visited in order by one thread.
  Tiles(Axes outer, const TiledAxis& rows, const TiledAxis& columns, int64_t cost, bool independent)
      : rows_(rows), columns_(columns), independent_(independent) {
    for (Axis& axis : outer) axis.strides.resize(N + 2);
    outer.push_back(rows_.axis_of_tiles(rows.axis, kFirstRow));
    outer.push_back(columns_.axis_of_tiles(columns.axis, kFirstColumn));
    walk_ = Walk<N + 2>(outer);
    const int64_t tile_cost = rows_.per_tile * columns_.per_tile * std::max<int64_t>(cost, 1);
    const bool small = walk_.size() <= 2 * kTaskElements / tile_cost;
    per_task_ = small ? std::max<int64_t>(walk_.size(), 1) : ceil_div(kTaskElements, tile_cost);
    tasks_ = ceil_div(walk_.size(), per_task_);
  }

  // Calls visit(tile) for every tile, from several threads if there is enough work.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const auto task = [&](int64_t index) {
      const int64_t begin = index * per_task_;
      walk_.for_each(begin, std::min(begin + per_task_, walk_.size()), [&](const auto& at) {
        Tile<N> tile{{}, rows_.length_from(at[kFirstRow]), columns_.length_from(at[kFirstColumn])};
        for (size_t i = 0; i < N; ++i) tile.offsets[i] = at[i];
        visit(tile);
      });
    };
    if (independent_) return parallel_for(tasks_, task);
    for (int64_t index = 0; index < tasks_; ++index) {
      poll_cancellation();
      task(index);
    }
  }

 private:
  // The walk tracks a tile's first row and column as two more offsets.
  static constexpr size_t kFirstRow = N, kFirstColumn = N + 1;

  struct Cut {
    int64_t extent = 0;
    int64_t per_tile = 1;

    Cut() = default;
    explicit Cut(const TiledAxis& tiled)
        : extent(tiled.axis.extent), per_tile(std::max<int64_t>(std::min(tiled.per_tile, extent), 1)) {}

    int64_t length_from(int64_t first) const { return std::min(per_tile, extent - first); }

    Axis axis_of_tiles(Axis axis, size_t counter) const {
      axis.strides.resize(N + 2);
      axis.strides[counter] = 1;
      for (int64_t& stride : axis.strides) stride *= per_tile;
      return {ceil_div(extent, per_tile), axis.strides};
    }
  };

  Walk<N + 2> walk_;
  Cut rows_;
  Cut columns_;
  int64_t per_task_ = 1;
  int64_t tasks_ = 0;
  bool independent_ = true;
};

}  // namespace popxl
