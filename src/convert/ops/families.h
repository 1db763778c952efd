// The families of built-in converters, and the few pieces that one family lends to another.
#pragma once

#include "convert/ops/call.h"

namespace kiln::ops {

void add_activations(Table& table);
void add_attention(Table& table);
void add_binary(Table& table);
void add_compaction(Table& table);
void add_control(Table& table);
void add_convolutions(Table& table);
void add_creation(Table& table);
void add_einsum(Table& table);
void add_embeddings(Table& table);
void add_indexing(Table& table);
void add_matmul(Table& table);
void add_normalization(Table& table);
void add_padding(Table& table);
void add_pooling(Table& table);
void add_quantization(Table& table);
void add_recurrent(Table& table);
void add_reductions(Table& table);
void add_resampling(Table& table);
void add_slicing(Table& table);
void add_sorting(Table& table);
void add_unary(Table& table);
void add_views(Table& table);

// Python's //.
Tensor floor_divide(Tensor a, Tensor b);
// torch.matmul: vectors count as matrices, and batch dimensions broadcast.
Tensor product(Tensor a, Tensor b);
Tensor linear(Tensor x, Tensor weight, Tensor bias);
// The least of `positions` at which x has its minimum or maximum, or NaN. Keeps the axes, as vector_norm does.
Tensor first_extreme(Tensor x, ScalarOp combine, Tensor positions, const Axes& axes);
Tensor vector_norm(Tensor x, double order, const Axes& axes);
// The first `count` values in order, and their positions.
Tensors sorted(Tensor x, int axis, bool descending, Sym count);
// The counterpart of Tensor::take_along.
Tensor scatter_along(Tensor base, int axis, const Index& index, Tensor updates, ScalarOp combine, Tensor mask = {});
// A vector for each dimension of the mask.
Tensors coordinates_of_true(const Call& c, Tensor mask);

}  // namespace kiln::ops
