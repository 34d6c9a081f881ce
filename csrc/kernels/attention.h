// What an attention kernel is to compute, checked.
#pragma once

#include <array>
#include <optional>

#include "kernels/attention_loops.h"
#include "kernels/map.h"

namespace popxl {

// The elementwise steps between the products. Stage i takes the map's input i and gives its result i.
enum Stage {
  kScores,       // from q k to the softmax
  kWeights,      // from the softmax to its products
  kWeightsGrad,  // from dy v to the softmax's gradient
  kScoresGrad,   // from that gradient to its products
  kStages
};

struct Attention {
  explicit Attention(const KernelSpec& spec);

  // Of the weights or of the scores' gradient, perhaps transposed, and one of `factors`.
  struct Product {
    Operand result;
    size_t factor;
    bool of_gradient;
    bool transposed;
  };

  struct Factor {
    Operand operand;
    bool is_left;
    bool by_queries;  // it has a row for each query
  };

  // Does nothing if the stage changes no value. Otherwise `target` may be `source`.
  void run_stage(Stage stage, Slots slots, int64_t row, int64_t rows, Columns columns, FloatRows source,
                 FloatRows target) const {
    if (stages[stage]) stages[stage]->run(slots, row, rows, columns.begin, columns.size(), source, target);
  }

  // The first batch that has the same operands of kScores.
  int64_t owner_of(int64_t batch) const { return offset_at(owners, 0, batch); }

  // The keys outside which these rows, counted through all batches, have probabilities of exactly 0, provided
  // that no element of q k exceeds kScoreBound in size.
  Columns visible_keys(Slots slots, int64_t row, int64_t rows) const;
  static constexpr float kScoreBound = 4096;

  int64_t batches = 1, queries, keys;
  DType softmax_dtype;
  std::vector<Factor> factors;
  std::optional<size_t> scores, weights_grad;  // the first of each one's two factors
  std::optional<Operand> kept;  // the probabilities: written if there are `scores`, or else read
  std::vector<Product> products;
  std::array<std::optional<BlockMap>, kStages> stages;
  double gradient_bound;  // the most that dy v may be for keys to be skipped, or 0 if they never are
  Axes owners;
  bool rows_share_masks;
  const AttentionLoops& loops = attention_loops();
};

}  // namespace popxl
