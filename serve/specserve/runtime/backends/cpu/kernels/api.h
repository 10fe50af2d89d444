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
  PAGE = 32,            // entries in a page of the KV cache
  PANEL = 32,           // outputs that a product computes together; a row of logits is padded to a multiple of it
  MAX_NODES = 256,      // in a segment's tree
  MAX_TENTATIVE = 128,  // entries that a recurrent layer keeps notes of, and has not absorbed
  MAX_THREADS = 256,
  ROTATION = 128,  // the largest block of the Hadamard rotation
  GROUP = 32,      // inputs whose int4 weights share a step
};

typedef enum { INT8, FLOAT32, BFLOAT16, FLOAT16, INT4 } Type;
typedef enum { ATTENTION, CONVOLUTION, DELTA_RULE } Mixer;
typedef enum { SILU, GELU_TANH, SIGMOID } Activation;

typedef struct {
  void *data;
  int64_t bytes;
} Buffer;

typedef struct {
  int64_t type, inputs, outputs;
  int64_t one_stream;  // 0 or 1: how it is packed, which changes only the speed; see ss_prefers_one_stream
  Buffer packed;
  Buffer observed;  // It is empty, or float[rows][inputs], to which a pass copies what it multiplies by the matrix.
} Matrix;           // One that a model lacks has no outputs.

// A matrix as an engine stores it; see ../stored.py.
typedef struct {
  Buffer weights;  // [inputs][outputs], or for int4 uint8[groups][GROUP / 2][outputs]
  Buffer steps;    // int8[groups][outputs], only for int4
  Buffer scales;   // float[outputs], only for integers
  Buffer balance;  // float[inputs], only for integers, or empty
  Buffer bias;     // float[outputs], or empty
} Stored;

// A layer adds up to three branches to the residual: its mixer, its MLP, and Gemma 4's side input. ../shape.py says
// what the parts compute. A buffer that a layer has no use for is empty.
typedef struct {
  int64_t mixer, heads, kv_heads, head_size, value_size;
  int64_t window;   // 0 if the layer attends to everything
  int64_t rotated;  // how many of a head's channels RoPE turns
  int64_t is_gated, borrows_kv;
  int64_t conv_width;
  double query_scale, residual_scale;
  // The outputs of `qkv` are, for
  //   ATTENTION    the queries, the keys and values unless it borrows those, and the gates if it has any
  //   CONVOLUTION  the gates before it, the gates after it, and its inputs
  //   DELTA_RULE   the queries, keys, values and gates; `rates` gives each head's strength, and then each one's step
  Matrix qkv, rates, output, gate_up, down, side_gate, side_down;
  Buffer attention_norm, mlp_norm;                            // float[hidden], before a branch
  Buffer attention_post_norm, mlp_post_norm, side_post_norm;  // float[hidden], after one
  Buffer query_norm, key_norm, value_norm;                    // float[head_size], or for values float[value_size]
  Buffer conv, conv_bias;                                     // float[conv_width][channels], and float[channels]
  Buffer decay, step_bias;                                    // float[heads]
  Buffer rope;  // float[positions][rotated], the cosines and then the sines
  // float16[pages][kv_heads][2][PAGE * head_size]. Keys are [PAGE / 16][head_size][16], so that each lane of a
  // vector is one key. Values are [PAGE][head_size].
  Buffer kv;
  Buffer states;  // of a recurrent layer, for each slot; see recurrence.h
  Buffer tap;     // float[pages][PAGE][hidden], where it keeps its input for a draft head
} Layer;

typedef struct {
  int64_t hidden, vocab, side_size, activation;
  int64_t positions, pages, slots;
  int64_t is_head;  // 0 or 1. A draft head's entry 0 is empty, and attention leaves it out.
  double epsilon, logit_cap;
  Buffer layers;  // Layer[]
  Matrix head;
  Matrix side;             // from the embeddings to each layer's side input
  Buffer norm, side_norm;  // float[hidden], and float[side_size]
  Buffer signs;            // float[ROTATION]
  Buffer tap;              // as a layer's, for the input of the final norm
} Model;

// One sequence's share of a pass, as in engine/runner.py.
typedef struct {
  int64_t start, tokens, logit_rows;
  int64_t slot, absorbed, settled;  // The slot's recurrent states hold so many entries before the pass, and after it.
  Buffer parents;                   // int32[], for the last entries if they are a tree; -1 is the entry before the tree
  Buffer pages;                     // int32[], the page of each PAGE entries
} Segment;

// The inputs have a row for each token of each segment, and the results one for each that wants logits.
typedef struct {
  Buffer segments;         // Segment[]
  Buffer embeddings;       // float[][hidden]
  Buffer side_embeddings;  // float[][layers][side_size]
  Buffer first_inputs;     // A first layer without an attention_norm, as in EAGLE-3, multiplies these by its `qkv`.
  Buffer logits;
  Buffer final_states;  // It is empty, or else float[][hidden], for the input of the final norm.
} Batch;

// The instruction sets that this processor has, from the fastest down, and then NULL.
API const char *ss_instruction_set(int64_t index);

// Which packing is the faster on this processor, with these kernels. All of them can read either.
API int64_t ss_prefers_one_stream(const char *instruction_set);

// The bytes that `packed` needs, or -1 if the matrix is not valid.
API int64_t ss_packed_bytes(const Matrix *matrix);

// Fills `packed`.
API const char *ss_pack(const Matrix *matrix, const Stored *stored);

API const char *ss_forward(const Model *model, const Batch *batch, const char *instruction_set, int64_t threads);

// One product by itself, from float[rows][inputs] to float[rows][outputs, padded to a multiple of PANEL].
API const char *ss_multiply(const Model *model, const Matrix *matrix, const Buffer *in, const Buffer *out,
                            const char *instruction_set, int64_t threads);

// Moves what the layers hold of a segment's `entries`, an ascending int32[], to the entries from its `start` on.
API const char *ss_keep(const Model *model, const Segment *segment, const Buffer *entries);
