// x86-64 with AVX2, FMA and F16C.
//
// AVX2 multiplies bytes into 16-bit sums of two products, and widening those to 32 bits takes a second multiplication.
// To do that a quarter as often, a block's four sums are added in 16 bits first. They may wrap on the way, but start
// from the block's offset, and so end as the true sum of eight products if that fits. Packing has marked the few
// blocks whose weights are large enough that it might not. Those are widened at every step.
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)

enum { MODERN_FLOATS = true, FLOAT_ROWS = 4, SWEEP_ROWS = 32 };
#include "sweep.h"

INLINE __m256i widened(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Half a block of weights stays in registers while the rows go by.
INLINE void add_half_block(const __m256i *from, const Block *x, int64_t stride, int rows, __m256i *to) {
  __m256i weights[4][2];
  UNROLLED for (int quad = 0; quad < 4; quad++) {
    weights[quad][0] = from[4 * quad];
    weights[quad][1] = from[4 * quad + 1];
  }
  for (const __m256i *end = to + 4 * rows; to != end; to += 4, x += stride) {
    __m256i left = _mm256_set1_epi32(BITS_AS(int32_t, x->offsets)), right = left;
    UNROLLED for (int quad = 0; quad < 4; quad++) {
      __m256i bytes = _mm256_set1_epi32(x->quads[quad]);
      left = _mm256_add_epi16(left, _mm256_maddubs_epi16(weights[quad][0], bytes));
      right = _mm256_add_epi16(right, _mm256_maddubs_epi16(weights[quad][1], bytes));
      __asm__("" : "+x"(left), "+x"(right));  // Otherwise the compiler reorders the sums, and runs out of registers.
    }
    to[0] = _mm256_add_epi32(to[0], widened(left));
    to[1] = _mm256_add_epi32(to[1], widened(right));
  }
}

__attribute__((noinline)) static void add_wide_block(const __m256i *weights, const Block *x, int64_t stride, int rows,
                                                     __m256i *to) {
  for (int row = 0; row < rows; row++, to += 4, x += stride)
    UNROLLED for (int quad = 0; quad < 4; quad++) {
      __m256i bytes = _mm256_set1_epi32(x->quads[quad]);
      __m256i offsets = _mm256_maddubs_epi16(_mm256_set1_epi8(WEIGHT_OFFSET), bytes);
      UNROLLED for (int i = 0; i < 4; i++) {
        __m256i pairs = _mm256_sub_epi16(_mm256_maddubs_epi16(weights[4 * quad + i], bytes), offsets);
        to[i] = _mm256_add_epi32(to[i], widened(pairs));
      }
    }
}

__attribute__((noinline)) static void int8_sums(const Sweep *restrict sweep, int rows, int32_t sums[restrict][PANEL]) {
  memset(sums, 0, rows * sizeof *sums);
  const __m256i *weights = (const __m256i *)sweep->weights;
  for (int64_t block = 0; block < sweep->blocks; block++, weights += BLOCK_BYTES / sizeof *weights) {
    const Block *x = sweep->x + block;
    UNROLLED for (int half = 0; half < 2; half++) {
      prefetch_quad(sweep, block, 2 * half);
      prefetch_quad(sweep, block, 2 * half + 1);
      if (!sweep->wide[block]) add_half_block(weights + 2 * half, x, sweep->stride, rows, (__m256i *)sums + 2 * half);
    }
    if (sweep->wide[block]) add_wide_block(weights, x, sweep->stride, rows, (__m256i *)sums);
  }
}

#include "kernels.h"
#pragma clang attribute pop
const Kernels avx2_kernels = KERNELS("avx2");
#endif
