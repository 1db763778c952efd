#pragma once

#include "network/builder.h"
#include "optimize/optimize.h"

namespace kiln {

// For each node, whether it is the same in every call: it depends on weights alone, and on no size.
std::vector<bool> constant_nodes(const Network& network);

// Folds a constant scale and shift for each channel, such as a batch norm, into the convolution before it.
Network fold_into_convolutions(const Network& network);
// Turns a softmax between two products into attention, where the target has a kernel for it.
Network find_attention(const Network& network, const Target& target);
// Moves a factor on the queries into the scale, and a triangle in the mask into the causal flag.
Network simplify_attention(const Network& network);
// Rounds an activation function that is written out in half precision once, at its end.
Network widen_activations(const Network& network);
// Turns products of one tensor with several constant matrices, such as Q, K and V, into one product.
Network merge_sibling_matmuls(const Network& network);
// Lets products of quantized operands read the 8-bit codes, and scales their sums instead.
Network multiply_codes(const Network& network, const Target& target);
// Sorts no more of each row than is read.
Network shorten_sorts(const Network& network);
// Replaces composites that the target has no better kernel for by their plain twins.
Network expand_composites(const Network& network, const Target& target);
// Finds a mean and a variance over pixels that lie far apart in one pass, along memory.
Network split_statistics(const Network& network, const Target& target);
// Turns a long reduction of few rows into two levels, so that it fills the machine.
Network split_long_rows(const Network& network, const Target& target);
// Pads and copies the operands of products, convolutions and attention into the layouts that their kernels read.
Network lay_out_operands(const Network& network, const Target& target);
// Moves all constant work into a network of its own.
Optimized split_off_preparation(const Network& network);

bool has_attention_kernel(Value q, Value k, Value v, const Target& target);
// A boolean mask as what it adds to the scores. Any other stays as it is.
Value as_addends(Builder& net, Value mask, DType type);
// Whether the elements may differ along this axis.
bool varies_along(Value x, int axis);
// The same values, with the size 1 along those of the first `axes` where they do not.
Value without_repeats(Builder& net, Value x, int axes);
// With one row or one column a product is bound by memory, and fuses best as a reduction.
bool is_thin(const Node& matmul);
// [..., n] as [..., chunks, length], with zeros at the end.
Value in_chunks(Builder& net, Value rows, Sym length);
// The same with the identity of `combine` after the first `count` elements.
Value filled_up(Builder& net, Value chunks, Sym count, ScalarOp combine);
// The same values, stored in this order.
Value copy_in_order(Builder& net, Value x, const Order& order);

}  // namespace kiln
