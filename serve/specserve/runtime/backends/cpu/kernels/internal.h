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
  MAX_CONV_WIDTH = 8,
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

INLINE int64_t parent_of(const Segment *segment, int64_t entry) {
  int64_t first = tree_start(segment);
  return entry < first ? entry - 1 : first + ((const int32_t *)segment->parents.data)[entry - first];
}

// The floats from one row of activations to the next.
INLINE int64_t stride(int64_t width) { return round_up(width, PANEL); }

// Where an entry lies, if all the pages are laid end to end.
INLINE int64_t place_of(const Segment *segment, int64_t entry) {
  return ((const int32_t *)segment->pages.data)[entry / PAGE] * (int64_t)PAGE + entry % PAGE;
}

// The keys of one head in the page that holds an entry. Its values follow them.
INLINE uint16_t *page_of(const Layer *layer, const Segment *segment, int64_t head, int64_t entry) {
  int64_t page = ((const int32_t *)segment->pages.data)[entry / PAGE];
  return (uint16_t *)layer->kv.data + (page * layer->kv_heads + head) * 2 * PAGE * layer->head_size;
}
INLINE int64_t key_offset(int64_t size, int64_t entry) { return entry % PAGE / LANES * LANES * size + entry % LANES; }
INLINE int64_t value_offset(int64_t size, int64_t entry) { return (PAGE + entry % PAGE) * size; }

// A slot's part of a recurrent layer's `states` is each head's matrix, and then the notes. A note is an entry's row of
// `qkv` and of `rates`. The first ones are of the last absorbed entries, which the convolution still reads.
INLINE int64_t matrix_floats(const Layer *layer) {
  return layer->mixer == DELTA_RULE ? layer->heads * layer->head_size * layer->value_size : 0;
}
INLINE int64_t note_floats(const Layer *layer) { return stride(layer->qkv.outputs) + stride(layer->rates.outputs); }
INLINE int64_t state_floats(const Layer *layer) {
  return matrix_floats(layer) + (layer->conv_width - 1 + MAX_TENTATIVE) * note_floats(layer);
}
INLINE float *state_of(const Layer *layer, const Segment *segment) {
  return (float *)layer->states.data + segment->slot * state_floats(layer);
}
// The note of the entry so far beyond those that are absorbed.
INLINE float *note_at(const Layer *layer, const Segment *segment, int64_t index) {
  return state_of(layer, segment) + matrix_floats(layer) + (layer->conv_width - 1 + index) * note_floats(layer);
}

// A segment's rows in a recurrent layer.
typedef struct {
  const Segment *segment;
  const float *qkv, *rates;
  float *out;
} Run;

// An entry's rows, from this pass or from the notes.
INLINE Run run_from(const Layer *layer, const Run *run, int64_t entry) {
  int64_t row = entry - run->segment->start, width = stride(layer->qkv.outputs);
  if (row >= 0)
    return (Run){run->segment, run->qkv + row * width, run->rates + row * stride(layer->rates.outputs),
                 run->out + row * stride(layer->output.inputs)};
  const float *note = note_at(layer, run->segment, entry - run->segment->absorbed);
  return (Run){run->segment, note, note + width, NULL};
}

// The delta rule prepares a query, a key, a value and two rates for each entry that is not absorbed yet.
INLINE int64_t prepared_floats(const Layer *layer) { return 2 * layer->head_size + layer->value_size + LANES; }
INLINE int64_t recurrence_room(const Layer *layer, const Segment *segment) {
  int64_t end = segment->start + segment->tokens;
  return (end - segment->absorbed) * prepared_floats(layer) + (end - segment->settled) * layer->head_size * LANES;
}

// What a product multiplies: `x`, normalized if there is a `gain`, or activation(x) * up if there is an `up`.
typedef struct {
  const float *x, *gain, *up;
  Activation activation;
} Operand;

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
  void (*prepare)(const Model *, const Matrix *, Operand, Input *, float *observed);
  // Computes the panels from `first` to `last`, and adds them to `out` or replaces it. `spare` holds a panel of int8.
  void (*multiply)(const Matrix *, const Input *, int64_t rows, int64_t first, int64_t last, float *out, bool add,
                   uint8_t *spare);
  // Rotates one KV head's queries and key in a row of `qkv`, and stores the key and the value.
  void (*store_kv)(const Model *, const Layer *, const Row *, int64_t head, float *qkv);
  // The queries have the same segment and KV head. `room` has 2 * HEAD_ROOM floats for each, and one for each entry.
  void (*attend)(const Model *, const Layer *, int64_t head, const Query *, int count, float *room);
  // One head of a recurrent layer. `room` has `recurrence_room` floats.
  void (*recur)(const Model *, const Layer *, const Run *, int64_t head, float *room);
  // Normalizes `branch` if there is a `gain`, adds it to `x`, and scales the sum.
  void (*add_branch)(float *x, float *branch, const float *gain, int64_t width, double epsilon, float scale);
  void (*cap_logits)(float *logits, int64_t count, float cap);
} Kernels;

// dispatch.c
extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;
const Kernels *kernels_named(const char *name);

// checks.c
const char *check_matrix(const Matrix *matrix);
const char *check_pack(const Matrix *matrix, const Stored *stored);
const char *check_forward(const Model *model, const Batch *batch);
const char *check_multiply(const Model *model, const Matrix *matrix, const Buffer *in, const Buffer *out);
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
