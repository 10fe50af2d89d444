// Which instruction sets this processor has.
#include "internal.h"

#if defined(__x86_64__)
#include <cpuid.h>

// The system must also save the wider registers, which is what XCR0 says.
static int usable(const Kernels **found) {
  unsigned a, b, c, d, count = 0;
  const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  const unsigned ymm = 0x06, zmm = 0xe6, avx512 = bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  if ((saved & zmm) == zmm && (b & avx512) == avx512 && (c & bit_AVX512VNNI)) found[count++] = &avx512_kernels;
  if ((saved & ymm) == ymm && (b & bit_AVX2)) found[count++] = &avx2_kernels;
  return (int)count;
}

// Zen 5 reads one stream 1.7 times as fast as eight. On Zen 3, eight are much faster. Only the AVX-512 kernels are
// quick to unpack the seven bits of one stream.
int64_t ss_prefers_one_stream(const char *instruction_set) {
  if (kernels_named(instruction_set) != &avx512_kernels) return false;
  unsigned a, b, c, d;
  const unsigned zen5_family = 0x1a;
  if (!__get_cpuid(0, &a, &b, &c, &d) || b != signature_AMD_ebx || !__get_cpuid(1, &a, &b, &c, &d)) return false;
  return (a >> 8 & 0xf) + (a >> 20 & 0xff) >= zen5_family;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int usable(const Kernels **found) {
  found[0] = &neon_kernels;
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 1 : 0;
}

#elif defined(__aarch64__) && defined(__APPLE__)

static int usable(const Kernels **found) {
  found[0] = &neon_kernels;  // Every Arm Mac has the dot product.
  return 1;
}

#else

static int usable(const Kernels **found) {
  (void)found;
  return 0;
}

#endif

#ifndef __x86_64__
int64_t ss_prefers_one_stream(const char *instruction_set) {
  (void)instruction_set;
  return false;
}
#endif

// In a virtual machine, asking the processor takes tens of microseconds, so it is asked once.
static const Kernels *available[4];

__attribute__((constructor)) static void find_available(void) {
  int count = usable(available);
  available[count] = &portable_kernels;
}

const char *ss_instruction_set(int64_t index) {
  for (int i = 0; available[i]; i++)
    if (i == index) return available[i]->name;
  return NULL;
}

const Kernels *kernels_named(const char *name) {
  for (int i = 0; name && available[i]; i++)
    if (!strcmp(name, available[i]->name)) return available[i];
  return NULL;
}
