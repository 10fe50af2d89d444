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
  LEVEL_OFFSET = 8,  // It is added to int4's levels, which are from -8 to 7.
  MAX_STEP = 15,     // A level times its step then fits a byte.
  BLOCK_WEIGHTS = LANES * PANEL,
  MAX_HEAD_SIZE = 1024,
  LINE = 64,  // bytes in a cache line
  PLANES = BLOCK_WEIGHTS / LINE,
};

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
INLINE bool is_integer(int64_t type) { return type == INT8 || type == INT4; }
INLINE int64_t size_of(int64_t type) { return is_integer(type) ? 1 : type == FLOAT32 ? 4 : 2; }

typedef enum { BYTES, SEVEN_BITS, NIBBLES } Packing;  // of integers

// The parts of a packed matrix. A panel's weights are a run of slices, and a slice has one piece in each plane:
//
//   floats  Two inputs, in two planes of LANES outputs. In bfloat16, an output's two weights share a 32-bit word, so
//           that a shift and a mask widen them.
//   int8    A block, in eight planes, [4 quads of inputs][2 halves of the outputs]. A piece is a line, [LANES][4].
//   int4    A group, which is two such blocks, with the first in the low half of each byte.
//
// If the planes lie far apart, a product reads as many streams at once. For one stream, a slice's pieces lie together,
// and a panel's steps come just before it. int8, whose weights have seven bits, then has only seven lines in a slice:
// the eighth is spread over their top bits.
typedef struct {
  int64_t panels, blocks, slices;
  int64_t panel_bytes, slice_bytes, plane_bytes;  // from one to the next
  int64_t steps_bytes;                            // from one panel's steps to the next one's
  bool one_stream;
  Packing packing;
  int planes;
  uint8_t *weights;
  float *scales, *bias, *balance;
  uint8_t *wide;  // For int8, [panels][blocks]: whether a block's sums might not fit 16 bits; see avx2.c.
  int8_t *steps;  // For int4, [groups][PANEL] in each panel.
} Packed;

Packed parts_of(const Matrix *matrix);

// Sixteen int8 activations. Each of `offsets` undoes the weights' offset for eight of them, modulo 2^16. For int4,
// those of a group's second block cover the first block too.
typedef struct {
  int32_t quads[4];
  uint16_t offsets[2];
} Block;

// One row of a product's input.
typedef struct {
  float *values;
  int64_t band;   // The rows of one sweep are a band, and their blocks take turns in memory: [blocks][band].
  float *banded;  // For a matrix of floats, the values again.
  Block *blocks;  // The rest is only for a matrix of integers.
  float scale;
  int32_t offset;  // It undoes the weights' offset for the whole row.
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

enum {
  MAX_QUERIES = 12,
  HEAD_ROOM = MAX_HEAD_SIZE + LANES,  // Rows that were a power of two apart would compete for the same cache sets.
};

typedef struct {
  const char *name;
  int float_band, integer_band;  // The most rows in a band. `attend` takes as many queries as the first.
  // The input is `x`, normalized if there is a `gain`, or SiLU(x) * up if there is an `up`.
  void (*prepare)(const Model *, const Matrix *, const float *x, const float *gain, const float *up, Input *,
                  float *observed);
  // Computes the panels from `first` to `last`, and adds them to `out` or replaces it. `spare` holds a panel of int8.
  void (*multiply)(const Matrix *, const Input *, int64_t rows, int64_t first, int64_t last, float *out, bool add,
                   uint8_t *spare);
  // Rotates one KV head's queries and key in a row of `qkv`, and stores the key and the value.
  void (*store_kv)(const Model *, const Layer *, const Row *, int64_t head, float *qkv);
  // The queries have the same segment and KV head. `room` has 2 * HEAD_ROOM floats for each, and one for each entry.
  void (*attend)(const Model *, const Layer *, int64_t head, const Query *, int count, float *room);
} Kernels;

// dispatch.c
extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;
const Kernels *kernels_named(const char *name);

// checks.c
const char *check_matrix(const Matrix *matrix);
const char *check_pack(const Matrix *matrix, const Stored *stored);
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
