// Lays a matrix out in the order in which a product reads it.
#include <stdlib.h>

#include "internal.h"

static int64_t panel_bytes(const Matrix *matrix) {
  return round_up(matrix->inputs, LANES) * PANEL * size_of(matrix->type);
}

Packed parts_of(const Matrix *matrix) {
  Packed parts = {.panels = divide_up(matrix->outputs, PANEL),
                  .blocks = divide_up(matrix->inputs, LANES),
                  .panel_bytes = panel_bytes(matrix),
                  .weights = matrix->packed.data};
  parts.scales = (float *)(parts.weights + parts.panels * parts.panel_bytes);
  parts.bias = parts.scales + parts.panels * PANEL;
  parts.wide = (uint8_t *)(parts.bias + parts.panels * PANEL);
  return parts;
}

int64_t ss_packed_bytes(const Matrix *matrix) {
  if (check_matrix(matrix)) return -1;
  int64_t each = panel_bytes(matrix) + 2 * PANEL * (int64_t)sizeof(float) + divide_up(matrix->inputs, LANES);
  return round_up(divide_up(matrix->outputs, PANEL) * each, 64);
}

// Copies the weights of one block, as [LANES][PANEL], with zeros beyond the matrix's edges.
static void read_block(const Matrix *matrix, const uint8_t *weights, int64_t panel, int64_t block, void *tile) {
  int64_t size = size_of(matrix->type), width = min(PANEL, matrix->outputs - panel * PANEL);
  memset(tile, 0, BLOCK_BYTES * size);
  for (int64_t i = 0; i < min(LANES, matrix->inputs - block * LANES); i++) {
    const uint8_t *from = weights + ((block * LANES + i) * matrix->outputs + panel * PANEL) * size;
    memcpy((uint8_t *)tile + i * PANEL * size, from, width * size);
  }
}

// Returns false if a weight is out of range.
static bool write_int8(const int8_t *restrict tile, uint8_t *restrict to, uint8_t *wide) {
  int16_t halves[2][PANEL] = {0}, largest = 0, largest_half = 0;
  for (int i = 0; i < LANES; i++)
    for (int n = 0; n < PANEL; n++) {
      int16_t size = (int16_t)abs(tile[i * PANEL + n]);
      halves[i / 2 % 2][n] += size;
      largest = size > largest ? size : largest;
    }
  for (int quad = 0; quad < 4; quad++)
    for (int n = 0; n < PANEL; n++)
      for (int i = 0; i < 4; i++)
        to[(quad * PANEL + n) * 4 + i] = (uint8_t)(tile[(quad * 4 + i) * PANEL + n] + WEIGHT_OFFSET);
  for (int n = 0; n < PANEL; n++) largest_half = (int16_t)max(largest_half, max(halves[0][n], halves[1][n]));
  *wide = largest_half * INT8_MAX > INT16_MAX;
  return largest <= MAX_WEIGHT;
}

static void write_floats(const uint8_t *tile, int64_t size, uint8_t *to, int64_t panel_bytes) {
  for (int i = 0; i < LANES; i++)
    for (int half = 0; half < 2; half++)
      memcpy(to + half * panel_bytes / 2 + i * LANES * size, tile + (i * PANEL + half * LANES) * size, LANES * size);
}

const char *ss_pack(const Matrix *matrix, const Buffer *weights, const Buffer *scales, const Buffer *bias) {
  const char *complaint = check_pack(matrix, weights, scales, bias);
  if (complaint) return complaint;
  Packed parts = parts_of(matrix);
  int64_t size = size_of(matrix->type);
  for (int64_t block = 0; block < parts.blocks; block++)
    for (int64_t panel = 0; panel < parts.panels; panel++) {
      uint8_t tile[BLOCK_BYTES * sizeof(float)], *to = parts.weights + panel * parts.panel_bytes;
      read_block(matrix, weights->data, panel, block, tile);
      if (matrix->type != INT8)
        write_floats(tile, size, to + block * LANES * LANES * size, parts.panel_bytes);
      else if (!write_int8((int8_t *)tile, to + block * BLOCK_BYTES, parts.wide + panel * parts.blocks + block))
        return "an int8 weight is outside -63 to 63";
    }
  for (int64_t n = 0; n < parts.panels * PANEL; n++) {
    parts.scales[n] = n < COUNT(*scales, float) ? ((const float *)scales->data)[n] : 1;
    parts.bias[n] = n < COUNT(*bias, float) ? ((const float *)bias->data)[n] : 0;
  }
  return NULL;
}
