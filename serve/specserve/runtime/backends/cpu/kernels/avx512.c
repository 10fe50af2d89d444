// x86-64 with AVX-512 and VNNI, whose one instruction adds four products of bytes to each 32-bit sum.
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"))), apply_to = function)

enum { MODERN_FLOATS = true, FLOAT_ROWS = 8, SWEEP_ROWS = 12 };
#include "sweep.h"

// All the sums stay in registers: 24 of the 32, for twelve rows.
INLINE void sweep_rows(const int rows, const Sweep *sweep, int32_t out[][PANEL]) {
  __m512i sums[SWEEP_ROWS][2];
  UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = _mm512_set1_epi32(sweep->inputs[row].offset);
  const __m512i *weights = (const __m512i *)sweep->weights;
  for (int64_t block = 0; block < sweep->blocks; block++)
    UNROLLED for (int quad = 0; quad < 4; quad++, weights += 2) {
      prefetch_quad(sweep, block, quad);
      UNROLLED for (int row = 0; row < rows; row++) {
        __m512i bytes = _mm512_set1_epi32(sweep->inputs[row].blocks[block].quads[quad]);
        sums[row][0] = _mm512_dpbusd_epi32(sums[row][0], weights[0], bytes);
        sums[row][1] = _mm512_dpbusd_epi32(sums[row][1], weights[1], bytes);
      }
    }
  UNROLLED for (int row = 0; row < rows; row++) memcpy(out[row], sums[row], sizeof sums[row]);
}

static void int8_sums(const Sweep *sweep, int rows, int32_t sums[][PANEL]) {
  WITH_COUNT(sweep_rows, rows, SWEEP_ROWS, sweep, sums)
}

#include "kernels.h"
#pragma clang attribute pop
const Kernels avx512_kernels = KERNELS("avx512-vnni");
#endif
