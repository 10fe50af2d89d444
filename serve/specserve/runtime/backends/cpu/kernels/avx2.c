// x86-64 with AVX2, FMA and F16C.
//
// AVX2 multiplies bytes into 16-bit sums of two products, and widening those to 32 bits takes a second multiplication.
// To do that a quarter as often, a block's four sums are added in 16 bits first. They may wrap on the way, but start
// from the block's offset, and so end as the true sum of eight products if that fits. Packing has marked the few
// blocks whose weights are large enough that it might not. Those are widened at every step.
//
// The levels of int4 are so small that a whole group's sums always fit, and the widening multiplies them by the step.
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)

enum { MODERN_FLOATS = true, FLOAT_ROWS = 6, FLOAT_HALVES = 1, SWEEP_ROWS = 32 };
enum { INT4_OFFSET = 0, FUSED_SWEEPS = 0, SHORT_SUMS = true };
#include "sweep.h"

INLINE __m256i widened(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Half a block of weights stays in registers while the rows go by.
INLINE void add_half_block(const __m256i *const lines[4], const Block *x, int rows, __m256i *to) {
  __m256i weights[4][2];
  UNROLLED_FOR (int quad = 0; quad < 4; quad++) {
    weights[quad][0] = lines[quad][0];
    weights[quad][1] = lines[quad][1];
  }
  for (const __m256i *end = to + 4 * rows; to != end; to += 4, x++) {
    __m256i left = _mm256_set1_epi32(BITS_AS(int32_t, x->offsets)), right = left;
    UNROLLED_FOR (int quad = 0; quad < 4; quad++) {
      __m256i bytes = _mm256_set1_epi32(x->quads[quad]);
      left = _mm256_add_epi16(left, _mm256_maddubs_epi16(weights[quad][0], bytes));
      right = _mm256_add_epi16(right, _mm256_maddubs_epi16(weights[quad][1], bytes));
      __asm__("" : "+x"(left), "+x"(right));  // Otherwise the compiler reorders the sums, and runs out of registers.
    }
    to[0] = _mm256_add_epi32(to[0], widened(left));
    to[1] = _mm256_add_epi32(to[1], widened(right));
  }
}

__attribute__((noinline)) static void add_wide_block(const Sweep *sweep, int64_t block, int rows, __m256i *to) {
  for (int row = 0; row < rows; row++, to += 4)
    UNROLLED_FOR (int quad = 0; quad < 4; quad++) {
      __m256i bytes = _mm256_set1_epi32(blocks_at(sweep, block)[row].quads[quad]);
      __m256i offsets = _mm256_maddubs_epi16(_mm256_set1_epi8(WEIGHT_OFFSET), bytes);
      UNROLLED_FOR (int i = 0; i < 4; i++) {
        __m256i weights = ((const __m256i *)stored_line(sweep, block, quad, i / 2, true))[i % 2];
        to[i] = _mm256_add_epi32(to[i], widened(_mm256_sub_epi16(_mm256_maddubs_epi16(weights, bytes), offsets)));
      }
    }
}

// A group's levels for eight outputs stay in registers while the rows go by.
INLINE void add_quarter_group(const Sweep *sweep, int64_t group, int quarter, __m256i steps, int rows, __m256i *to) {
  __m256i levels[2][4];
  UNROLLED_FOR (int quad = 0; quad < 4; quad++) {
    __m256i both = ((const __m256i *)stored_line(sweep, group, quad, quarter / 2, quarter % 2 == 0))[quarter % 2];
    levels[0][quad] = _mm256_and_si256(both, _mm256_set1_epi8(15));
    levels[1][quad] = _mm256_and_si256(_mm256_srli_epi16(both, 4), _mm256_set1_epi8(15));
  }
  const Block *x[] = {blocks_at(sweep, 2 * group), blocks_at(sweep, 2 * group + 1)};
  for (int row = 0; row < rows; row++) {
    __m256i sum = _mm256_set1_epi32(BITS_AS(int32_t, x[1][row].offsets));
    UNROLLED_FOR (int part = 0; part < 2; part++)
      UNROLLED_FOR (int quad = 0; quad < 4; quad++) {
        __m256i bytes = _mm256_set1_epi32(x[part][row].quads[quad]);
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(levels[part][quad], bytes));
      }
    to[4 * row] = _mm256_add_epi32(to[4 * row], _mm256_madd_epi16(sum, steps));
  }
}

INLINE void add_groups(const Sweep *sweep, int rows, __m256i *to) {
  for (int64_t group = 0; group < sweep->blocks / 2; group++)
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      Pairs steps = steps_of(sweep, group, half);  // BITS_AS would take its `lo` for its `hi`.
      add_quarter_group(sweep, group, 2 * half, (__m256i)steps.lo, rows, to + 2 * half);
      add_quarter_group(sweep, group, 2 * half + 1, (__m256i)steps.hi, rows, to + 2 * half + 1);
    }
}

__attribute__((noinline)) static void integer_sums(const Sweep *restrict sweep, int rows,
                                                   int32_t sums[restrict][PANEL]) {
  for (int row = 0; row < rows; row++) __builtin_memset_inline(sums[row], 0, sizeof sums[row]);
  if (sweep->packing == NIBBLES) return add_groups(sweep, rows, (__m256i *)sums);
  for (int64_t block = 0; block < sweep->blocks; block++) {
    if (sweep->wide[block]) {
      add_wide_block(sweep, block, rows, (__m256i *)sums);
      continue;
    }
    UNROLLED_FOR (int half = 0; half < 2; half++) {
      const __m256i *lines[4];
      UNROLLED_FOR (int quad = 0; quad < 4; quad++) lines[quad] = stored_line(sweep, block, quad, half, true);
      add_half_block(lines, blocks_at(sweep, block), rows, (__m256i *)sums + 2 * half);
    }
  }
}

#include "kernels.h"
#pragma clang attribute pop
const Kernels avx2_kernels = KERNELS("avx2");
#endif
