// The working memory of one call, which forward.c, mixers.c and linear.c share.
#pragma once
#include "internal.h"

enum { PARTS_PER_THREAD = 8 };

typedef struct {
  int64_t first, count;  // A query's number is its row times the heads in a group, plus its head in the group.
} Group;

typedef struct {
  const Model *model;
  const Kernels *kernels;
  Team team;
  int64_t count;  // of rows

  void *taken[24];
  int taken_count;
  bool failed;

  // for products
  Input *inputs;
  float *banded;
  Block *blocks;
  uint8_t *spare;
  int64_t spare_bytes;  // for each worker

  // for layers
  const Layer *layer;
  Row *rows;
  Group *groups;
  Run *runs;
  int64_t group_count, run_count, room_floats;
  float *residual, *side, *qkv, *mixed, *inner, *branch;
  float *room;  // `room_floats` for each worker
} Pass;

// A product, whose operand has a row every `x_stride` and `up_stride` floats.
typedef struct {
  Pass *pass;
  const Matrix *matrix;
  Operand in;
  int64_t x_stride, up_stride;
  float *out;
  bool add;
} Linear;

// The bands are equally tall, because a sweep of very few rows would wait for each of its sums.
INLINE int64_t band_of(int64_t rows, int64_t most) { return divide_up(rows, divide_up(rows, most)); }

// linear.c
// Takes the threads, and the memory for products of up to `widest` inputs. Unless it complains, `end_pass` must follow.
const char *begin_pass(Pass *pass, const char *instruction_set, int64_t threads, int64_t widest);
// The array starts on a cache line. If there is no memory, the pass has `failed`.
void *take(Pass *pass, int64_t count, int64_t size);
const char *end_pass(Pass *pass);
void run_linear(Linear linear);

// mixers.c. Each reads `qkv`, and the last two write `mixed`.
void store_keys(Pass *pass);
void attend_rows(Pass *pass);
void recur_rows(Pass *pass);
