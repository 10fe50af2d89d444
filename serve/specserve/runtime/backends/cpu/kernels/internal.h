// What the library's files share: the layouts in memory, and the kernels that each instruction set provides.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "api.h"

#define INLINE static inline __attribute__((always_inline, unused))
#define COUNT(buffer, type) ((buffer).bytes / (int64_t)sizeof(type))

enum {
  LANES = 16,          // floats in a vector, and inputs in a block
  WEIGHT_OFFSET = 64,  // It is added to int8 weights, because x86 multiplies unsigned bytes by signed ones.
  MAX_WEIGHT = 63,
  BLOCK_WEIGHTS = LANES * PANEL,
  LINE = 64,  // bytes in a cache line
  PLANES = BLOCK_WEIGHTS / LINE,
};

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
INLINE int64_t size_of(int64_t type) { return type == INT8 ? 1 : type == FLOAT32 ? 4 : 2; }

// The parts of a packed matrix.
//
// Floats are [panels][2 halves][inputs][LANES]. In bfloat16, an output's weights for two inputs in a row share a 32-bit
// word, so that a shift and a mask widen them.
//
// A block of int8 is eight lines, [4 quads of inputs][2][LANES outputs][4 inputs], and each of those lines is in a
// plane of its own, [panels][blocks][LINE]. A product thus reads eight streams at once, which processors fetch from
// memory much faster than one.
typedef struct {
  int64_t panels, blocks, panel_bytes, plane_bytes;  // For int8, `panel_bytes` is within one plane.
  uint8_t *weights;
  float *scales, *bias;
  uint8_t *wide;  // [panels][blocks]: whether a block's sums might not fit 16 bits; see avx2.c
} Packed;

Packed parts_of(const Matrix *matrix);

// Sixteen int8 activations. Each of `offsets` undoes WEIGHT_OFFSET for eight of them, modulo 2^16.
typedef struct {
  int32_t quads[4];
  uint16_t offsets[2];
} Block;

// One row of a product's input.
typedef struct {
  float *values;
  // For a matrix of floats, the values again. The rows of one sweep are a band, which is [blocks][band][LANES].
  float *banded;
  int64_t band;
  Block *blocks;  // The rest is only for an int8 matrix.
  float scale;
  int32_t offset;  // It undoes WEIGHT_OFFSET for the whole row.
} Input;

// One token of a pass.
typedef struct {
  const Segment *segment;
  int64_t entry, position;  // They differ in a tree, where siblings have the same position.
} Row;

INLINE int64_t tree_start(const Segment *segment) {
  return segment->start + segment->tokens - COUNT(segment->parents, int32_t);
}

// The keys of one head in the page that holds an entry. Its values follow them.
INLINE uint16_t *page_of(const Model *model, const Layer *layer, const Segment *segment, int64_t head, int64_t entry) {
  int64_t page = ((const int32_t *)segment->pages.data)[entry / PAGE];
  return (uint16_t *)layer->kv.data + (page * model->kv_heads + head) * 2 * PAGE * model->head_size;
}
INLINE int64_t key_offset(int64_t size, int64_t entry) { return entry % PAGE / LANES * LANES * size + entry % LANES; }
INLINE int64_t value_offset(int64_t size, int64_t entry) { return (PAGE + entry % PAGE) * size; }

typedef struct {
  const Row *row;
  const float *query;
  float *output;
} Query;

enum { MAX_QUERIES = 8 };

typedef struct {
  const char *name;
  int queries;  // how many `attend` takes at once
  int band;     // the most rows in a band
  // The input is `x`, normalized if there is a `gain`, or SiLU(x) * up if there is an `up`.
  void (*prepare)(const Model *, const Matrix *, const float *x, const float *gain, const float *up, Input *);
  // Computes the panels from `first` to `last`, and adds them to `out` or replaces it.
  void (*multiply)(const Matrix *, const Input *, int64_t rows, int64_t first, int64_t last, float *out, bool add);
  // Rotates one KV head's queries and key in a row of `qkv`, and stores the key and the value.
  void (*store_kv)(const Model *, const Layer *, const Row *, int64_t head, float *qkv);
  // The queries have the same segment and KV head. Each has `room` floats of `scores`.
  void (*attend)(const Model *, const Layer *, int64_t head, const Query *, int count, float *scores, int64_t room);
} Kernels;

// dispatch.c
extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;
const Kernels *kernels_named(const char *name);

// checks.c
const char *check_matrix(const Matrix *matrix);
const char *check_pack(const Matrix *matrix, const Buffer *weights, const Buffer *scales, const Buffer *bias);
const char *check_forward(const Model *model, const Buffer *segments, const Buffer *embeddings, const Buffer *logits);
const char *check_keep(const Model *model, const Segment *segment, const Buffer *entries);

// pool.c
typedef struct {
  int threads;  // that work on this pass
  int workers;  // A task's `worker` is less than this.
  bool has_pool;
} Team;
typedef void Task(void *context, int64_t first, int64_t last, int worker);

Team take_team(int threads);
void release_team(const Team *team);
// Runs the items from 0 to `count` as at most `parts` ranges, and returns when all are done.
void in_parallel(const Team *team, Task *task, void *context, int64_t count, int64_t parts);
