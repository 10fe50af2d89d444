// The start of each instruction set's file. That file defines these, and then includes kernels.h:
//   MODERN_FLOATS  whether it has a fused multiply-add and conversions of float16
//   FLOAT_ROWS     how many vectors of float sums its registers hold
//   SWEEP_ROWS     how many rows `int8_sums` takes
//   int8_sums      the exact sums of one panel's weights, without their offset, times each row's activations
#pragma once
#include "vectors.h"

typedef struct {
  const uint8_t *weights, *wide;
  int64_t blocks;
  const Input *inputs;
  const Block *x;  // The rows' blocks are `stride` apart.
  int64_t stride;
  uintptr_t ahead;  // where to prefetch, which may be past the end of the matrix
  int64_t pace;     // bytes to prefetch for each block
} Sweep;

// Called for each quarter of each block, so that requests to memory are evenly spread.
INLINE void prefetch_quad(const Sweep *sweep, int64_t block, int quad) {
  uintptr_t at = sweep->ahead + block * sweep->pace + quad * sweep->pace / 4;
  __builtin_prefetch((const void *)at, 0, 2);
  __builtin_prefetch((const void *)(at + sweep->pace / 8), 0, 2);
}
