// After a tree is verified, its accepted path becomes part of the sequence.
#include "internal.h"

static void move_kv(const Layer *layer, const Segment *segment, int64_t from, int64_t to) {
  int64_t size = layer->head_size;
  for (int64_t head = 0; head < layer->kv_heads; head++) {
    const uint16_t *source = page_of(layer, segment, head, from);
    uint16_t *target = page_of(layer, segment, head, to);
    for (int64_t i = 0; i < size; i++)
      target[key_offset(size, to) + i * LANES] = source[key_offset(size, from) + i * LANES];
    memmove(target + value_offset(size, to), source + value_offset(size, from), size * sizeof *source);
  }
}

static void move_tap(const Model *model, Buffer tap, const Segment *segment, int64_t from, int64_t to) {
  int64_t bytes = model->hidden * sizeof(float);
  char *rows = tap.data;
  if (tap.bytes) memmove(rows + place_of(segment, to) * bytes, rows + place_of(segment, from) * bytes, bytes);
}

static void move_entry(const Model *model, const Segment *segment, int64_t from, int64_t to) {
  for (int64_t i = 0; i < COUNT(model->layers, Layer); i++) {
    const Layer *layer = (const Layer *)model->layers.data + i;
    move_tap(model, layer->tap, segment, from, to);
    if (layer->mixer != ATTENTION)
      memmove(note_at(layer, segment, to - segment->absorbed), note_at(layer, segment, from - segment->absorbed),
              note_floats(layer) * sizeof(float));
    else if (!layer->borrows_kv)
      move_kv(layer, segment, from, to);
  }
  move_tap(model, model->tap, segment, from, to);
}

const char *ss_keep(const Model *model, const Segment *segment, const Buffer *entries) {
  const char *complaint = check_keep(model, segment, entries);
  if (complaint) return complaint;
  const int32_t *path = entries->data;
  for (int64_t i = 0; i < COUNT(*entries, int32_t); i++)
    if (path[i] != segment->start + i) move_entry(model, segment, path[i], segment->start + i);
  return NULL;
}
