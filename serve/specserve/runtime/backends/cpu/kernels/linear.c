// A product on all the threads, and the memory that it works in.
#include <stdlib.h>

#include "pass.h"

enum { PART_BYTES = 2 << 20 };  // A thread takes at least this much of a matrix at a time, so that prefetching pays.

void *take(Pass *pass, int64_t count, int64_t size) {
  void *memory = pass->taken[pass->taken_count++] = malloc(count * size + 63);
  pass->failed |= !memory;
  return (void *)round_up((intptr_t)memory, 64);
}

const char *begin_pass(Pass *pass, const char *instruction_set, int64_t threads, int64_t widest) {
  if (!(pass->kernels = kernels_named(instruction_set))) return "this processor lacks the instruction set";
  if (threads < 1 || threads > MAX_THREADS) return "a pass takes 1 to 256 threads";
  pass->team = take_team((int)threads);
  // The padding keeps rows from lying a power of two apart, where they would compete for the same cache sets.
  int64_t rows = pass->count, apart = stride(widest) + 4 * LANES;
  float *values = take(pass, rows * apart, sizeof(float));
  pass->inputs = take(pass, rows, sizeof(Input));
  pass->banded = take(pass, (rows + pass->kernels->float_band) * apart, sizeof(float));
  pass->blocks = take(pass, (rows + pass->kernels->integer_band) * apart / LANES, sizeof(Block));
  pass->spare_bytes = apart * PANEL;
  pass->spare = take(pass, pass->team.workers, pass->spare_bytes);
  for (int64_t row = 0; !pass->failed && row < rows; row++) pass->inputs[row] = (Input){.values = values + row * apart};
  return NULL;
}

const char *end_pass(Pass *pass) {
  release_team(&pass->team);
  while (pass->taken_count) free(pass->taken[--pass->taken_count]);
  return pass->failed ? "there is not enough memory for the pass" : NULL;
}

static void prepare_rows(void *context, int64_t first, int64_t last, int worker) {
  const Linear *linear = context;
  const Pass *pass = linear->pass;
  const Matrix *matrix = linear->matrix;
  int64_t width = matrix->inputs;
  int64_t band =
      band_of(pass->count, is_integer(matrix->type) ? pass->kernels->integer_band : pass->kernels->float_band);
  (void)worker;
  for (int64_t row = first; row < last; row++) {
    Input *input = pass->inputs + row;
    int64_t block = row / band * band * stride(width) / LANES + row % band;
    input->band = band, input->banded = pass->banded + block * LANES, input->blocks = pass->blocks + block;
    float *observed = matrix->observed.bytes ? (float *)matrix->observed.data + row * width : NULL;
    Operand in = linear->in;
    in.x += row * linear->x_stride;
    if (in.up) in.up += row * linear->up_stride;
    pass->kernels->prepare(pass->model, matrix, in, input, observed);
  }
}

static void multiply_panels(void *context, int64_t first, int64_t last, int worker) {
  const Linear *linear = context;
  const Pass *pass = linear->pass;
  uint8_t *spare = pass->spare + worker * pass->spare_bytes;
  pass->kernels->multiply(linear->matrix, pass->inputs, pass->count, first, last, linear->out, linear->add, spare);
}

void run_linear(Linear linear) {
  const Team *team = &linear.pass->team;
  in_parallel(team, prepare_rows, &linear, linear.pass->count, team->threads);
  int64_t each = max(1, min(PARTS_PER_THREAD, linear.matrix->packed.bytes / PART_BYTES / team->threads));
  in_parallel(team, multiply_panels, &linear, divide_up(linear.matrix->outputs, PANEL), each * team->threads);
}

const char *ss_multiply(const Model *model, const Matrix *matrix, const Buffer *in, const Buffer *out,
                        const char *instruction_set, int64_t threads) {
  const char *complaint = check_multiply(model, matrix, in, out);
  if (complaint) return complaint;
  Pass pass = {model, .count = COUNT(*in, float) / matrix->inputs};
  if ((complaint = begin_pass(&pass, instruction_set, threads, matrix->inputs))) return complaint;
  if (!pass.failed) run_linear((Linear){&pass, matrix, {.x = in->data}, matrix->inputs, .out = out->data});
  return end_pass(&pass);
}
