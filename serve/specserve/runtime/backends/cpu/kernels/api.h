// The library's interface. ../library.py mirrors it for ctypes.
//
// The caller owns all memory, and gives each pointer with its size. Every function checks those sizes before it
// reads or writes, and returns NULL or a description of what is wrong.
#pragma once
#include <stdint.h>

#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API __attribute__((visibility("default")))
#endif

enum {
  PAGE = 32,        // entries in a page of the KV cache
  PANEL = 32,       // outputs that a product computes together; a row of logits is padded to a multiple of it
  MAX_NODES = 256,  // in a segment's tree
  MAX_THREADS = 256,
  ROTATION = 128,  // the largest block of the Hadamard rotation
  GROUP = 32,      // inputs whose int4 weights share a step
};

typedef enum { INT8, FLOAT32, BFLOAT16, FLOAT16, INT4 } Type;

typedef struct {
  void *data;
  int64_t bytes;
} Buffer;

typedef struct {
  int64_t type, inputs, outputs;
  int64_t one_stream;  // 0 or 1: how it is packed, which changes only the speed; see ss_prefers_one_stream
  Buffer packed;
  Buffer
      observed;  // It is empty, or else float[rows][inputs], to which a pass copies what it multiplies by the matrix.
} Matrix;

// A matrix as an engine stores it; see ../stored.py.
typedef struct {
  Buffer weights;  // [inputs][outputs], or for int4 uint8[groups][GROUP / 2][outputs]
  Buffer steps;    // int8[groups][outputs], only for int4
  Buffer scales;   // float[outputs], only for integers
  Buffer balance;  // float[inputs], only for integers, or empty
  Buffer bias;     // float[outputs], or empty
} Stored;

typedef struct {
  Matrix qkv, output, gate_up, down;
  Buffer attention_norm, mlp_norm;  // float[hidden]
  Buffer query_norm, key_norm;      // float[head_size], or empty
  // float16[pages][kv_heads][2][PAGE * head_size]. Keys are [PAGE / 16][head_size][16], so that each lane of a
  // vector is one key. Values are [PAGE][head_size].
  Buffer kv;
  int64_t window;  // 0 if the layer attends to everything
} Layer;

typedef struct {
  int64_t hidden, inner, heads, kv_heads, head_size, vocab;
  double epsilon;
  Buffer layers;  // Layer[]
  Matrix head;
  Buffer norm;   // float[hidden]
  Buffer rope;   // float[positions][head_size], the cosines and then the sines
  Buffer signs;  // float[ROTATION]
} Model;

// One sequence's share of a pass, as in engine/runner.py.
typedef struct {
  int64_t start, tokens, logit_rows;
  Buffer parents;  // int32[], for the last entries if they are a tree; -1 is the entry before the tree
  Buffer pages;    // int32[], the page of each PAGE entries
} Segment;

// The instruction sets that this processor has, from the fastest down, and then NULL.
API const char *ss_instruction_set(int64_t index);

// Which packing is the faster on this processor, with these kernels. All of them can read either.
API int64_t ss_prefers_one_stream(const char *instruction_set);

// The bytes that `packed` needs, or -1 if the matrix is not valid.
API int64_t ss_packed_bytes(const Matrix *matrix);

// Fills `packed`.
API const char *ss_pack(const Matrix *matrix, const Stored *stored);

// Runs the segments' tokens, whose embeddings lie end to end, and writes the rows of logits that they want.
API const char *ss_forward(const Model *model, const Buffer *segments, const Buffer *embeddings, const Buffer *logits,
                           const char *instruction_set, int64_t threads);

// Moves the KV of a segment's `entries`, an ascending int32[], to the entries from its `start` on.
API const char *ss_keep(const Model *model, const Segment *segment, const Buffer *entries);
