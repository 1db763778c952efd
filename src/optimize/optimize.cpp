#include "optimize/passes.h"

namespace kiln {

Network legalize(const Network& network, const Target& target) {
  Network result = expand_composites(network, target);
  result = split_long_rows(result, target);
  // From here on each operand of a template is a plain view of something that can be stored.
  return lay_out_operands(result, target);
}

Optimized optimize(const Network& network, const Target& target) {
  Network result = simplify_attention(find_attention(network, target));
  result = widen_activations(result);
  result = merge_sibling_matmuls(result);
  result = multiply_codes(result, target);
  result = fold_into_convolutions(result);
  result = shorten_sorts(result);
  result = legalize(result, target);
  // Last, so that the padding and repacking of weights happen once too.
  return split_off_preparation(result);
}

}  // namespace kiln
