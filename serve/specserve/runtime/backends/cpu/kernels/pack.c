// Lays a matrix out in the order in which a product reads it.
#include <stdlib.h>

#include "internal.h"

// With this much more than a multiple of 4,096 bytes, the planes use different sets of the cache.
enum { STAGGER = 9 * LINE };

// The rows of stored weights, LANES of which make a line in each plane.
static int64_t stored_rows(const Matrix *matrix) {
  return matrix->type == INT4 ? round_up(matrix->inputs, GROUP) / 2 : matrix->inputs;
}

// Returns the matrix's bytes. The pointers are made from integers, because there may be no memory yet.
static int64_t lay_out(const Matrix *matrix, Packed *parts) {
  bool integers = is_integer(matrix->type), int4 = matrix->type == INT4;
  int64_t panels = divide_up(matrix->outputs, PANEL), lines = divide_up(stored_rows(matrix), LANES);
  int64_t slices = integers ? lines : lines * LANES / 2;
  Packing packing = int4 ? NIBBLES : integers && matrix->one_stream ? SEVEN_BITS : BYTES;
  int planes = !integers ? 2 : packing == SEVEN_BITS ? PLANES - 1 : PLANES;
  int64_t piece = integers ? LINE : 2 * LANES * size_of(matrix->type), steps = int4 * round_up(slices * PANEL, LINE);
  *parts = (Packed){panels,
                    lines << int4,
                    slices,
                    .slice_bytes = piece,
                    .steps_bytes = steps,
                    .one_stream = matrix->one_stream,
                    .packing = packing,
                    .planes = planes};
  uintptr_t start = (uintptr_t)matrix->packed.data, next = start + (matrix->one_stream ? steps : panels * steps);
  parts->steps = int4 ? (int8_t *)start : NULL, parts->weights = (uint8_t *)next;
  if (matrix->one_stream) {
    parts->plane_bytes = piece, parts->slice_bytes = planes * piece;
    parts->panel_bytes = parts->steps_bytes = steps + slices * planes * piece;
    next = start + panels * parts->panel_bytes;
  } else if (integers) {
    parts->panel_bytes = slices * piece, parts->plane_bytes = round_up(panels * slices * piece, 4096) + STAGGER;
    next += planes * parts->plane_bytes;
  } else {
    parts->plane_bytes = slices * piece, parts->panel_bytes = planes * slices * piece;
    next += panels * parts->panel_bytes;
  }
  parts->scales = (float *)next, next += panels * PANEL * sizeof(float);
  parts->bias = (float *)next, next += panels * PANEL * sizeof(float);
  parts->balance = (float *)next, next += parts->blocks * LANES * sizeof(float);
  parts->wide = (uint8_t *)next, next += matrix->type == INT8 ? panels * slices : 0;
  return round_up((int64_t)(next - start), LINE);
}

Packed parts_of(const Matrix *matrix) {
  Packed parts;
  lay_out(matrix, &parts);
  return parts;
}

int64_t ss_packed_bytes(const Matrix *matrix) { return check_matrix(matrix) ? -1 : lay_out(matrix, &(Packed){0}); }

// Copies the weights of one block, as [LANES][PANEL], with zeros beyond the matrix's edges.
static void read_block(const Matrix *matrix, const uint8_t *weights, int64_t panel, int64_t block, void *tile) {
  int64_t size = size_of(matrix->type), width = min(PANEL, matrix->outputs - panel * PANEL);
  memset(tile, 0, BLOCK_WEIGHTS * size);
  for (int64_t i = 0; i < min(LANES, stored_rows(matrix) - block * LANES); i++) {
    const uint8_t *from = weights + ((block * LANES + i) * matrix->outputs + panel * PANEL) * size;
    memcpy((uint8_t *)tile + i * PANEL * size, from, width * size);
  }
}

static void write_lines(const uint8_t *restrict tile, uint8_t *restrict to, const Packed *parts) {
  uint8_t lines[PLANES][LINE], offset = parts->packing == NIBBLES ? 0 : WEIGHT_OFFSET;
  for (int plane = 0; plane < PLANES; plane++) {
    const uint8_t *from = tile + plane / 2 * 4 * PANEL + plane % 2 * LANES;
    for (int n = 0; n < LANES; n++)
      for (int i = 0; i < 4; i++) lines[plane][4 * n + i] = (uint8_t)(from[i * PANEL + n] + offset);
  }
  for (int plane = 0; plane < parts->planes; plane++, to += parts->plane_bytes) {
    for (int i = 0; parts->packing == SEVEN_BITS && i < LINE; i++)
      lines[plane][i] |= lines[PLANES - 1][i] >> plane << 7;
    memcpy(to, lines[plane], LINE);
  }
}

// Returns false if a step is out of range.
static bool write_steps(const int8_t *restrict from, int64_t count, int8_t *restrict to) {
  bool valid = true;
  memset(to, 0, PANEL);
  for (int64_t n = 0; n < count; n++) valid &= abs(to[n] = from[n]) <= MAX_STEP;
  return valid;
}

// Returns false if a weight is out of range.
static bool measure_int8(const int8_t *tile, uint8_t *wide) {
  int16_t halves[2][PANEL] = {0}, largest = 0, largest_half = 0;
  for (int i = 0; i < LANES; i++)
    for (int n = 0; n < PANEL; n++) {
      int16_t size = (int16_t)abs(tile[i * PANEL + n]);
      halves[i / 2 % 2][n] += size;
      largest = size > largest ? size : largest;
    }
  for (int n = 0; n < PANEL; n++) largest_half = (int16_t)max(largest_half, max(halves[0][n], halves[1][n]));
  *wide = largest_half * INT8_MAX > INT16_MAX;
  return largest <= MAX_WEIGHT;
}

static void write_floats(const uint8_t *tile, int64_t type, uint8_t *to, const Packed *parts) {
  int64_t size = size_of(type);
  for (int half = 0; half < 2; half++, tile += LANES * size, to += parts->plane_bytes)
    for (int i = 0; i < LANES; i++) {
      const uint8_t *from = tile + i * PANEL * size;
      uint8_t *piece = to + i / 2 * parts->slice_bytes;
      if (type != BFLOAT16)
        memcpy(piece + i % 2 * LANES * size, from, LANES * size);
      else
        for (int n = 0; n < LANES; n++) memcpy(piece + 4 * n + i % 2 * 2, from + 2 * n, 2);
    }
}

static void fill(float *to, int64_t count, Buffer from, float otherwise) {
  for (int64_t i = 0; i < count; i++) to[i] = i < COUNT(from, float) ? ((const float *)from.data)[i] : otherwise;
}

const char *ss_pack(const Matrix *matrix, const Stored *stored) {
  const char *complaint = check_pack(matrix, stored);
  if (complaint) return complaint;
  Packed parts = parts_of(matrix);
  int64_t blocks = divide_up(stored_rows(matrix), LANES);
  for (int64_t block = 0; block < blocks; block++)
    for (int64_t panel = 0; panel < parts.panels; panel++) {
      uint8_t tile[BLOCK_WEIGHTS * sizeof(float)], *to = parts.weights + panel * parts.panel_bytes;
      read_block(matrix, stored->weights.data, panel, block, tile);
      if (!is_integer(matrix->type)) {
        write_floats(tile, matrix->type, to + block * LANES / 2 * parts.slice_bytes, &parts);
        continue;
      }
      write_lines(tile, to + block * parts.slice_bytes, &parts);
      if (matrix->type == INT8) {
        if (!measure_int8((int8_t *)tile, parts.wide + panel * blocks + block))
          return "an int8 weight is outside -63 to 63";
        continue;
      }
      const int8_t *steps = (const int8_t *)stored->steps.data + block * matrix->outputs + panel * PANEL;
      if (!write_steps(steps, min(PANEL, matrix->outputs - panel * PANEL),
                       parts.steps + panel * parts.steps_bytes + block * PANEL))
        return "an int4 step is outside -15 to 15";
    }
  fill(parts.scales, parts.panels * PANEL, stored->scales, 1);
  fill(parts.bias, parts.panels * PANEL, stored->bias, 0);
  fill(parts.balance, parts.blocks * LANES, stored->balance, 1);
  return NULL;
}
