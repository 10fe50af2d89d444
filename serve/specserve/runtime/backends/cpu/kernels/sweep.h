// The start of each instruction set's file. That file defines these, and then includes kernels.h:
//   MODERN_FLOATS  whether it has a fused multiply-add and conversions of float16
//   FLOAT_ROWS, FLOAT_HALVES  the rows, and the vectors in each, whose float sums its registers hold
//   SWEEP_ROWS     how many rows `integer_sums` takes
//   INT4_OFFSET    what `line_of` adds to int4 weights: 128 for unsigned bytes, or 0 for signed ones
//   FUSED_SWEEPS   how many sweeps unpack a panel for themselves; for more, it is unpacked once beforehand
//   SHORT_SUMS     whether `integer_sums` adds in 16 bits, and so needs a Block's offsets and int4's bare levels
//   integer_sums   the exact sums of one panel's weights, without their offset, times each row's activations
#pragma once
#include "vectors.h"

// Where a sweep prefetches, which may be past the end of the matrix.
typedef struct {
  uintptr_t start;
  int64_t pace, apart;  // bytes for each slice, and for each plane
} Ahead;

typedef struct {
  const uint8_t *weights, *wide;
  const int8_t *steps;
  Packing packing;
  int64_t blocks, slice_bytes, plane_bytes;
  const Input *inputs;
  Ahead ahead, steps_ahead;
} Sweep;

INLINE void prefetch_at(const Ahead *ahead, int64_t slice, int plane) {
  __builtin_prefetch((const void *)(ahead->start + slice * ahead->pace + plane * ahead->apart), 0, 2);
}

typedef uint8_t Line __attribute__((ext_vector_type(LINE), may_alias));
typedef uint16_t Pairs __attribute__((ext_vector_type(LINE / 2), may_alias));

INLINE const Block *blocks_at(const Sweep *sweep, int64_t block) {
  return sweep->inputs->blocks + block * sweep->inputs->band;
}

// The stored line with four inputs and half of the panel's outputs.
INLINE const void *stored_line(const Sweep *sweep, int64_t index, int quad, int half, const bool prefetch) {
  int plane = 2 * quad + half;
  if (prefetch) prefetch_at(&sweep->ahead, index, plane);
  return sweep->weights + index * sweep->slice_bytes + plane * sweep->plane_bytes;
}

// The steps of a group for half of the panel's outputs, each in both halves of a 32-bit word.
INLINE Pairs steps_of(const Sweep *sweep, int64_t group, int half) {
  if (!half) prefetch_at(&sweep->steps_ahead, group, 0);
  Pairs steps = BITS_AS(Pairs, CONVERT(*(const Bytes *)(sweep->steps + group * PANEL + half * LANES), Ints));
  return __builtin_shufflevector(steps, steps, 0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 14, 14, 16, 16, 18, 18, 20,
                                 20, 22, 22, 24, 24, 26, 26, 28, 28, 30, 30);
}

// What a sweep keeps in registers while it reads one slice.
typedef struct {
  int64_t index;
  Pairs steps[2], bases[2];  // for NIBBLES
  Pairs eighth;              // for SEVEN_BITS
} Slice;

INLINE int blocks_in(const Packing packing) { return packing == NIBBLES ? 2 : 1; }

INLINE Slice slice_at(const Packing packing, const Sweep *sweep, int64_t index) {
  Slice slice = {.index = index};
  UNROLLED_FOR (int half = 0; half < 2 * (packing == NIBBLES); half++) {
    slice.steps[half] = steps_of(sweep, index, half);
    slice.bases[half] = (uint16_t)(128 * 0x101) - (uint16_t)(LEVEL_OFFSET * 0x101) * slice.steps[half];
  }
  UNROLLED_FOR (int plane = 0; plane < (PLANES - 1) * (packing == SEVEN_BITS); plane++)
    slice.eighth =
        (slice.eighth | (*(const Pairs *)stored_line(sweep, index, plane / 2, plane % 2, true) & 0x8080)) >> 1;
  return slice;
}

// A line of one of the slice's blocks, as bytes. In int4, one 16-bit product gives two weights, because with 128 added
// each is from 8 to 248, and so neither carries into the other.
INLINE Line line_of(const Packing packing, const Sweep *sweep, const Slice *slice, int block, int quad, int half) {
  if (packing == SEVEN_BITS && half && quad == 3) return BITS_AS(Line, slice->eighth);
  Pairs stored = *(const Pairs *)stored_line(sweep, slice->index, quad, half, !block && packing != SEVEN_BITS);
  if (packing != NIBBLES) return BITS_AS(Line, packing == BYTES ? stored : stored & 0x7f7f);
  Pairs weights = ((block ? stored >> 4 : stored) & 0x0f0f) * slice->steps[half] + slice->bases[half];
  return BITS_AS(Line, weights) ^ (uint8_t)(128 - INT4_OFFSET);
}

// Calls `function` with the rows and the sweep's packing as constants.
#define WITH_ROWS_AND_PACKING(function, rows, sweep, ...)               \
  UNROLLED_FOR (Packing packing = BYTES; packing <= NIBBLES; packing++) \
    if ((sweep)->packing == packing) WITH_COUNT(function, rows, SWEEP_ROWS, packing, sweep, __VA_ARGS__)
