// Lays a matrix out in the order in which a product reads it.
#include <stdlib.h>

#include "internal.h"

// With this much more than a multiple of 4,096 bytes, the planes use different sets of the cache.
enum { STAGGER = 9 * LINE };

static Packed sizes_of(const Matrix *matrix) {
  Packed sizes = {.panels = divide_up(matrix->outputs, PANEL), .blocks = divide_up(matrix->inputs, LANES)};
  sizes.panel_bytes = sizes.blocks * (matrix->type == INT8 ? LINE : BLOCK_WEIGHTS * size_of(matrix->type));
  if (matrix->type == INT8) sizes.plane_bytes = round_up(sizes.panels * sizes.panel_bytes, 4096) + STAGGER;
  return sizes;
}

static int64_t weight_bytes(const Packed *sizes) {
  return sizes->plane_bytes ? PLANES * sizes->plane_bytes : sizes->panels * sizes->panel_bytes;
}

Packed parts_of(const Matrix *matrix) {
  Packed parts = sizes_of(matrix);
  parts.weights = matrix->packed.data;
  parts.scales = (float *)(parts.weights + weight_bytes(&parts));
  parts.bias = parts.scales + parts.panels * PANEL;
  parts.wide = (uint8_t *)(parts.bias + parts.panels * PANEL);
  return parts;
}

int64_t ss_packed_bytes(const Matrix *matrix) {
  if (check_matrix(matrix)) return -1;
  Packed sizes = sizes_of(matrix);
  return round_up(weight_bytes(&sizes) + sizes.panels * (2 * PANEL * (int64_t)sizeof(float) + sizes.blocks), LINE);
}

// Copies the weights of one block, as [LANES][PANEL], with zeros beyond the matrix's edges.
static void read_block(const Matrix *matrix, const uint8_t *weights, int64_t panel, int64_t block, void *tile) {
  int64_t size = size_of(matrix->type), width = min(PANEL, matrix->outputs - panel * PANEL);
  memset(tile, 0, BLOCK_WEIGHTS * size);
  for (int64_t i = 0; i < min(LANES, matrix->inputs - block * LANES); i++) {
    const uint8_t *from = weights + ((block * LANES + i) * matrix->outputs + panel * PANEL) * size;
    memcpy((uint8_t *)tile + i * PANEL * size, from, width * size);
  }
}

// Returns false if a weight is out of range.
static bool write_int8(const int8_t *restrict tile, uint8_t *restrict to, int64_t plane_bytes, uint8_t *wide) {
  int16_t halves[2][PANEL] = {0}, largest = 0, largest_half = 0;
  for (int i = 0; i < LANES; i++)
    for (int n = 0; n < PANEL; n++) {
      int16_t size = (int16_t)abs(tile[i * PANEL + n]);
      halves[i / 2 % 2][n] += size;
      largest = size > largest ? size : largest;
    }
  for (int plane = 0; plane < PLANES; plane++, to += plane_bytes) {
    const int8_t *from = tile + plane / 2 * 4 * PANEL + plane % 2 * LANES;
    for (int n = 0; n < LANES; n++)
      for (int i = 0; i < 4; i++) to[4 * n + i] = (uint8_t)(from[i * PANEL + n] + WEIGHT_OFFSET);
  }
  for (int n = 0; n < PANEL; n++) largest_half = (int16_t)max(largest_half, max(halves[0][n], halves[1][n]));
  *wide = largest_half * INT8_MAX > INT16_MAX;
  return largest <= MAX_WEIGHT;
}

static void write_floats(const uint8_t *tile, int64_t type, uint8_t *to, int64_t panel_bytes) {
  int64_t size = size_of(type);
  for (int half = 0; half < 2; half++, tile += LANES * size, to += panel_bytes / 2)
    for (int i = 0; i < LANES; i++) {
      const uint8_t *from = tile + i * PANEL * size;
      if (type != BFLOAT16)
        memcpy(to + i * LANES * size, from, LANES * size);
      else
        for (int n = 0; n < LANES; n++) memcpy(to + i / 2 * LINE + 4 * n + i % 2 * 2, from + 2 * n, 2);
    }
}

const char *ss_pack(const Matrix *matrix, const Buffer *weights, const Buffer *scales, const Buffer *bias) {
  const char *complaint = check_pack(matrix, weights, scales, bias);
  if (complaint) return complaint;
  Packed parts = parts_of(matrix);
  int64_t size = size_of(matrix->type);
  for (int64_t block = 0; block < parts.blocks; block++)
    for (int64_t panel = 0; panel < parts.panels; panel++) {
      uint8_t tile[BLOCK_WEIGHTS * sizeof(float)], *to = parts.weights + panel * parts.panel_bytes;
      read_block(matrix, weights->data, panel, block, tile);
      if (matrix->type != INT8)
        write_floats(tile, matrix->type, to + block * LANES * LANES * size, parts.panel_bytes);
      else if (!write_int8((int8_t *)tile, to + block * LINE, parts.plane_bytes,
                           parts.wide + panel * parts.blocks + block))
        return "an int8 weight is outside -63 to 63";
    }
  for (int64_t n = 0; n < parts.panels * PANEL; n++) {
    parts.scales[n] = n < COUNT(*scales, float) ? ((const float *)scales->data)[n] : 1;
    parts.bias[n] = n < COUNT(*bias, float) ? ((const float *)bias->data)[n] : 0;
  }
  return NULL;
}
