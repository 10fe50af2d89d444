// Vectors of 16 floats. The compiler splits one into as many registers as the instruction set needs, and the order of
// every sum stays the same. So all instruction sets that have a fused multiply-add give the same bits.
#pragma once

typedef float Floats __attribute__((ext_vector_type(LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((ext_vector_type(LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((ext_vector_type(LANES), aligned(4), may_alias));
typedef uint16_t Shorts __attribute__((ext_vector_type(LANES), aligned(2), may_alias));
typedef _Float16 Halves __attribute__((ext_vector_type(LANES), aligned(2), may_alias));
typedef int8_t Bytes __attribute__((ext_vector_type(LANES), aligned(1), may_alias));

#define CONVERT __builtin_convertvector
#define BITS_AS(type, value) __builtin_bit_cast(type, value)
#define UNROLLED_FOR _Pragma("clang loop unroll(full)") for

// Calls `function` with `count`, which is from 1 to `most`, as a constant, so that its sums can live in registers.
#define WITH_COUNT(function, count, most, ...)                      \
  UNROLLED_FOR (int constant = 1; constant <= (most); constant++) { \
    if ((count) == constant) function(constant, __VA_ARGS__);       \
  }

static const Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
// Adding this rounds a float to a whole number, which is then in the low bits of the result.
static const float ROUNDER = 0x1.8p23f;

INLINE Floats load(const float *from) { return *(const Floats *)from; }
INLINE void store(float *to, Floats value) { *(Floats *)to = value; }

// Lanes from `count` on are 0, and are not read.
INLINE Floats load_first(const float *from, int64_t count) {
  if (count >= LANES) return load(from);
  float part[LANES] = {0};
  memcpy(part, from, count * sizeof(float));
  return load(part);
}

// The type is float32 or float16.
INLINE Floats load_as(const Type type, const void *from) {
  if (type == FLOAT32) return load(from);
  if (MODERN_FLOATS) return CONVERT(*(const Halves *)from, Floats);
  Bits bits = CONVERT(*(const Shorts *)from, Bits);
  Bits not_finite = (bits & 0x7c00) == 0x7c00 ? (Bits)0x7f800000 : (Bits)0;
  return BITS_AS(Floats, (bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | not_finite) * 0x1p112f;
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return MODERN_FLOATS ? __builtin_elementwise_fma(a, b, c) : a * b + c;
}

// A NaN in `x` stays.
INLINE Floats at_least(Floats x, Floats least) { return x < least ? least : x; }
INLINE Floats at_most(Floats x, Floats most) { return x > most ? most : x; }

INLINE float sum_of(Floats x) {
  float __attribute__((ext_vector_type(4))) four = (x.lo.lo + x.hi.lo) + (x.lo.hi + x.hi.hi);
  return (four.x + four.z) + (four.y + four.w);
}

// e^x is 2^n e^r, for a small r. The logarithm of 2 is split in two so that n times its first part is exact.
INLINE Floats exponential(Floats x) {
  x = at_most(at_least(x, -80.0f), 80.0f);
  Floats rounded = multiply_add(x, 1.44269504f, ROUNDER), n = rounded - ROUNDER;
  Floats r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, x)), series = 1.0f / 720;
  const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLLED_FOR (int i = 0; i < 6; i++) series = multiply_add(series, r, terms[i]);
  return series * BITS_AS(Floats, (BITS_AS(Bits, rounded) + 127) << 23);
}
