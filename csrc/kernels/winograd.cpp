#include "kernels/winograd.h"

namespace popxl {
namespace {

constexpr int64_t kMinChannels = 16, kMaxInputs = 2048;
// In multiply-adds, for each position and channel of a tile, and for each position of a filter.
constexpr double kTileCost = 5, kFilterCost = 8, kCachedFilterCost = 4;

}  // namespace

std::optional<WinogradTiles> WinogradTiles::choose(const Image& image, const Window& window,
                                                   const Filters& filters, const Image& result, int largest) {
  const Triple ones{1, 1, 1};
  const bool applies = window.taps == Triple{1, 3, 3} && window.stride == ones && window.dilation == ones &&
                       image.sizes[0] == 1 && result.sizes[0] == 1 && window.start[0] == 0 &&
                       filters.groups == 1 && image.channel_stride == 1;
  if (!applies || std::min(filters.inputs, filters.outputs) < kMinChannels || filters.inputs > kMaxInputs)
    return std::nullopt;
  std::optional<WinogradTiles> best;
  double least = kTaps * static_cast<double>(result.pixels());
  for (int side = 2; side <= largest; ++side) {
    const Triple grid{1, ceil_div(result.sizes[1], side), ceil_div(result.sizes[2], side)};
    const WinogradTiles tiles{side, grid, result.count * volume(grid), winograd_loops(side, image.dtype)};
    const double per_tile = 1 + kTileCost / filters.inputs + kTileCost / filters.outputs;
    const double cost =
        tiles.positions() * (tiles.count * per_tile + (filters.cache ? kCachedFilterCost : kFilterCost));
    if (cost < least) best = tiles, least = cost;
  }
  return best;
}

ImageRegion WinogradTiles::ahead(const Image& image, Range tiles, Range channels) const {
  // The first pixel below the patches of the row of tiles that holds the one before `tile`.
  const auto end_before = [&](int64_t tile) {
    const int64_t rows = ceil_div(std::min(tile, count), grid[2]);
    const int64_t within = rows % grid[1] ? std::min(rows % grid[1] * side + 1, image.sizes[1]) : 0;
    return (rows / grid[1] * image.sizes[1] + within) * image.sizes[2];
  };
  const int64_t first = end_before(tiles.first + tiles.count);
  return {first, end_before(tiles.first + 2 * tiles.count) - first, channels.first, channels.count};
}

void WinogradTiles::read(Slots slots, const Image& image, const Triple& start, Range tiles, Range channels,
                         decltype(WinogradLoops::from_patches) transform, Squares target) const {
  for_each_line(grid, tiles.first, tiles.count, [&](const Line& line, int64_t done) {
    transform({image.at(slots, line.image * image.image_stride + channels.first), image.sizes[1],
               image.sizes[2], image.strides[1], image.strides[2], line.first[1] * side - start[1],
               line.first[2] * side - start[2], line.length, channels.count},
              {target.data + done * target.stride, target.position_stride, target.stride});
  });
}

}  // namespace popxl
