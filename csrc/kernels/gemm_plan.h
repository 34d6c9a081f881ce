// Chooses how to compute a float32 matrix product, and how to cut it into tasks.
#pragma once

#include "kernels/gemm.h"

namespace popxl {

// Every extent is at least 1. Of the matrices only the layouts count.
struct GemmProblem {
  int64_t batches;
  Extents size;
  Matrix a;
  Matrix b;
  Matrix c;
  bool read_only_a = false, read_only_b = false;  // whether a packed copy would stay valid from run to run
  int64_t share = 0;                              // of the depth, if the running sums are float16
  bool one_a = false, one_b = false;              // whether it is the same in every batch
  bool b_is_packed = false;                       // all of it, beforehand
};

// The problem whose product is the transpose of this one's.
GemmProblem transposed(const GemmProblem& problem);

struct GemmPlan {
  bool transpose;  // if set, the rest describes the transposed problem
  BlockConfig config;
  Extents block;  // a depth below the problem's gives partial products, to be added up
  int64_t blocks_per_task;
  bool shares_b;  // whether blocks with the same part of b follow each other, and a thread packs it only once
  bool cache_b;   // whether to put all of b in the packed-weight cache
};

// The thread count affects only the block's rows and columns, and so no result.
GemmPlan plan_gemm(const GemmProblem& problem, int threads);

}  // namespace popxl
