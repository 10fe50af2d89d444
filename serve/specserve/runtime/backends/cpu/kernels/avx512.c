// x86-64 with AVX-512 and VNNI, whose one instruction adds four products of bytes to each 32-bit sum.
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,prfchw"))), \
                             apply_to = function)

enum { MODERN_FLOATS = true, FLOAT_ROWS = 12, FLOAT_HALVES = 2, SWEEP_ROWS = 12 };
enum { INT4_OFFSET = 128, FUSED_SWEEPS = 3, SHORT_SUMS = false };
#include "sweep.h"

// All the sums stay in registers: 24 of the 32, for twelve rows.
INLINE void sweep_rows(const int rows, const Packing packing, const Sweep *sweep, int32_t out[][PANEL]) {
  __m512i sums[SWEEP_ROWS][2];
  UNROLLED_FOR (int row = 0; row < rows; row++)
    sums[row][0] = sums[row][1] = _mm512_set1_epi32(sweep->inputs[row].offset);
  const Block *x = sweep->inputs->blocks;
  for (int64_t index = 0; index < sweep->blocks / blocks_in(packing); index++) {
    Slice slice = slice_at(packing, sweep, index);
    UNROLLED_FOR (int block = 0; block < blocks_in(packing); block++, x += sweep->inputs->band) {
      // If this were unrolled, the compiler would load all of a block's inputs first, and run out of registers.
#pragma clang loop unroll(disable)
      for (int quad = 0; quad < 4; quad++) {
        __m512i left = BITS_AS(__m512i, line_of(packing, sweep, &slice, block, quad, 0));
        __m512i right = BITS_AS(__m512i, line_of(packing, sweep, &slice, block, quad, 1));
        UNROLLED_FOR (int row = 0; row < rows; row++) {
          __m512i bytes = _mm512_set1_epi32(x[row].quads[quad]);
          sums[row][0] = _mm512_dpbusd_epi32(sums[row][0], left, bytes);
          sums[row][1] = _mm512_dpbusd_epi32(sums[row][1], right, bytes);
        }
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < rows; row++) memcpy(out[row], sums[row], sizeof sums[row]);
}

static void integer_sums(const Sweep *restrict sweep, int rows, int32_t sums[restrict][PANEL]) {
  WITH_ROWS_AND_PACKING(sweep_rows, rows, sweep, sums)
}

#include "kernels.h"
#pragma clang attribute pop
const Kernels avx512_kernels = KERNELS("avx512-vnni");
#endif
