#include "convert/ops/families.h"

namespace kiln {

void add_builtin_converters(Registry& registry) {
  using namespace ops;
  Table table(registry);
  for (const auto add_family :
       {add_activations, add_attention, add_binary,       add_compaction, add_control,    add_convolutions,
        add_creation,    add_einsum,    add_embeddings,   add_indexing,   add_matmul,     add_normalization,
        add_padding,     add_pooling,   add_quantization, add_recurrent,  add_reductions, add_resampling,
        add_slicing,     add_sorting,   add_unary,        add_views}) {
    add_family(table);
  }
}

}  // namespace kiln
