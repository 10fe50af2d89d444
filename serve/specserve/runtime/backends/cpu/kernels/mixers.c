// Shares out the work of a layer's mixer, which is the one part of a layer that reads other tokens.
#include "pass.h"

enum { SMALL_STORE = 16 };  // With fewer heads than this to store, sharing the work takes longer than doing it.

static void store_heads(void *context, int64_t first, int64_t last, int worker) {
  const Pass *pass = context;
  (void)worker;
  for (int64_t job = first; job < last; job++) {
    int64_t head = job / pass->count, row = job % pass->count;
    float *qkv = pass->qkv + row * stride(pass->layer->qkv.outputs);
    pass->kernels->store_kv(pass->model, pass->layer, pass->rows + row, head, qkv);
  }
}

void store_keys(Pass *pass) {
  int64_t jobs = pass->count * pass->layer->kv_heads;
  in_parallel(&pass->team, store_heads, pass, jobs, jobs < SMALL_STORE ? 1 : pass->team.threads);
}

static void attend_groups(void *context, int64_t first, int64_t last, int worker) {
  const Pass *pass = context;
  const Layer *layer = pass->layer;
  int64_t shared = layer->heads / layer->kv_heads, size = layer->head_size;
  for (int64_t job = first; job < last; job++) {
    int64_t head = job / pass->group_count;
    Group group = pass->groups[job % pass->group_count];
    Query queries[MAX_QUERIES];
    for (int64_t i = 0; i < group.count; i++) {
      int64_t row = (group.first + i) / shared, column = (head * shared + (group.first + i) % shared) * size;
      queries[i] = (Query){pass->rows + row, pass->qkv + row * stride(layer->qkv.outputs) + column,
                           pass->mixed + row * stride(layer->output.inputs) + column};
    }
    pass->kernels->attend(pass->model, layer, head, queries, (int)group.count, pass->room + worker * pass->room_floats);
  }
}

// Queries of one segment and KV head read the same keys and values, so they are computed several at a time.
void attend_rows(Pass *pass) {
  int64_t shared = pass->layer->heads / pass->layer->kv_heads;
  pass->group_count = 0;
  for (int64_t first = 0, last = 0; first < pass->count; first = last) {
    while (last < pass->count && pass->rows[last].segment == pass->rows[first].segment) last++;
    int64_t band = band_of((last - first) * shared, pass->kernels->float_band);
    for (int64_t query = first * shared; query < last * shared; query += band)
      pass->groups[pass->group_count++] = (Group){query, min(band, last * shared - query)};
  }
  int64_t jobs = pass->layer->kv_heads * pass->group_count;
  in_parallel(&pass->team, attend_groups, pass, jobs, PARTS_PER_THREAD * pass->team.threads);
}

static void recur_heads(void *context, int64_t first, int64_t last, int worker) {
  const Pass *pass = context;
  for (int64_t job = first; job < last; job++)
    pass->kernels->recur(pass->model, pass->layer, pass->runs + job % pass->run_count, job / pass->run_count,
                         pass->room + worker * pass->room_floats);
}

// A note only ever moves to an earlier place, so none is overwritten before it is read.
static void take_notes(void *context, int64_t first, int64_t last, int worker) {
  const Pass *pass = context;
  const Layer *layer = pass->layer;
  int64_t width = stride(layer->qkv.outputs);
  (void)worker;
  for (const Run *run = pass->runs + first; run < pass->runs + last; run++) {
    const Segment *segment = run->segment;
    for (int64_t entry = segment->settled + 1 - layer->conv_width; entry < segment->start + segment->tokens; entry++) {
      Run from = run_from(layer, run, entry);
      float *note = memmove(note_at(layer, segment, entry - segment->settled), from.qkv, width * sizeof(float));
      memmove(note + width, from.rates, stride(layer->rates.outputs) * sizeof(float));
    }
  }
}

// The rows of `rates` are in `inner`.
void recur_rows(Pass *pass) {
  const Layer *layer = pass->layer;
  pass->run_count = 0;
  for (int64_t row = 0; row < pass->count; row += pass->rows[row].segment->tokens) {
    const Segment *segment = pass->rows[row].segment;
    float *state = state_of(layer, segment);
    if (!segment->absorbed) memset(state, 0, (note_at(layer, segment, 0) - state) * sizeof(float));
    pass->runs[pass->run_count++] =
        (Run){segment, pass->qkv + row * stride(layer->qkv.outputs), pass->inner + row * stride(layer->rates.outputs),
              pass->mixed + row * stride(layer->output.inputs)};
  }
  in_parallel(&pass->team, recur_heads, pass, layer->heads * pass->run_count, pass->team.threads);
  in_parallel(&pass->team, take_notes, pass, pass->run_count, pass->team.threads);
}
