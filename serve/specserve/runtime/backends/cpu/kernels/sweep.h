// The start of each instruction set's file. That file defines these, and then includes kernels.h:
//   MODERN_FLOATS  whether it has a fused multiply-add and conversions of float16
//   FLOAT_ROWS     how many queries attention takes at once
//   FLOAT_SWEEP_ROWS, FLOAT_HALVES  the rows, and the halves of a panel, whose float sums its registers hold
//   SWEEP_ROWS     how many rows `int8_sums` takes
//   int8_sums      the exact sums of one panel's weights, without their offset, times each row's activations
#pragma once
#include "vectors.h"

typedef struct {
  const uint8_t *weights, *wide;
  int64_t blocks, plane_bytes;
  const Input *inputs;
  const Block *x;  // The rows' blocks are `stride` apart.
  int64_t stride;
  uintptr_t ahead;  // where to prefetch in the first plane, which may be past the end of the matrix
  int64_t pace;     // bytes to prefetch in each plane for each block
} Sweep;

// The weights of four inputs and half of the panel's outputs. It also prefetches further along the same plane.
INLINE const void *line_of(const Sweep *sweep, int64_t block, int quad, int half) {
  int64_t plane = (2 * quad + half) * sweep->plane_bytes;
  __builtin_prefetch((const void *)(sweep->ahead + block * sweep->pace + plane), 0, 2);
  return sweep->weights + block * LINE + plane;
}
