// The end of each instruction set's file: the kernels that all of them share, compiled once for each.
#pragma once
#include "inputs.h"
// The others use the norm and the activations of inputs.h.
#include "attention.h"
#include "products.h"
#include "recurrence.h"

_Static_assert((int)FLOAT_ROWS <= (int)MAX_QUERIES, "forward.c has room for MAX_QUERIES");

#define KERNELS(name) {name, FLOAT_ROWS, SWEEP_ROWS, prepare, multiply, store_kv, attend, recur, add_branch, cap_logits}
