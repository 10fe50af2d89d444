// The AVX-512 file, compiled for a processor that has only AVX2, and put in the place of the AVX2 file.
// Its two intrinsics are written out as the Intel Intrinsics Guide defines them.
#include <immintrin.h>
#include <stdint.h>

typedef union {
  __m512i whole;
  int32_t dwords[16];
  uint8_t unsigned_bytes[64];
  int8_t signed_bytes[64];
} Register;

__attribute__((target("avx2,fma,f16c"), always_inline)) static inline __m512i set1(int32_t value) {
  Register result;
  for (int j = 0; j < 16; j++) result.dwords[j] = value;
  return result.whole;
}

__attribute__((noinline)) static void dpbusd(Register *sums, const Register *a, const Register *b) {
  for (int byte = 0; byte < 64; byte++) sums->dwords[byte / 4] += a->unsigned_bytes[byte] * b->signed_bytes[byte];
}

#define _mm512_set1_epi32 set1
#define _mm512_dpbusd_epi32(source, a, b)            \
  ({                                                 \
    Register result = {source};                      \
    dpbusd(&result, &(Register){a}, &(Register){b}); \
    result.whole;                                    \
  })
#define target(features) target("avx2,fma,f16c")
#define avx512_kernels avx2_kernels
#include "avx512.c"
