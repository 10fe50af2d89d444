// After a tree is verified, its accepted path becomes part of the sequence.
#include "internal.h"

static void move_entry(const Model *model, const Layer *layer, const Segment *segment, int64_t from, int64_t to) {
  int64_t size = model->head_size;
  for (int64_t head = 0; head < model->kv_heads; head++) {
    const uint16_t *source = page_of(model, layer, segment, head, from);
    uint16_t *target = page_of(model, layer, segment, head, to);
    for (int64_t i = 0; i < size; i++)
      target[key_offset(size, to) + i * LANES] = source[key_offset(size, from) + i * LANES];
    memmove(target + value_offset(size, to), source + value_offset(size, from), size * sizeof *source);
  }
}

const char *ss_keep(const Model *model, const Segment *segment, const Buffer *entries) {
  const char *complaint = check_keep(model, segment, entries);
  if (complaint) return complaint;
  const Layer *layers = model->layers.data;
  const int32_t *path = entries->data;
  for (int64_t layer = 0; layer < COUNT(model->layers, Layer); layer++)
    for (int64_t i = 0; i < COUNT(*entries, int32_t); i++)
      if (path[i] != segment->start + i) move_entry(model, layers + layer, segment, path[i], segment->start + i);
  return NULL;
}
