// Products through cuBLASLt and cuDNN. They take what they can of the epilogue, and a kernel of ours does the rest.
#include "codegen/cuda/product.h"
#include "support/containers.h"

namespace kiln::cuda {
namespace {

using Kind = ExprNode::Kind;

// relu(product + bias + residual), with any of the three left out.
struct LibraryEpilogue {
  Expr bias = nullptr;
  Expr residual = nullptr;
  bool relu = false;
};

class LibraryProduct {
 public:
  LibraryProduct(PlanWriter& writer, const Task& task, const Product& product)
      : writer_(writer), task_(task), product_(product), window_(product.node->as<op::Convolution>()) {
    const auto& [batch, m, n, k, a, b, accumulator, store, node] = product;
    channel_ = window_ != nullptr ? batch.variable * n.extent + n.variable : n.variable;
    dense_ = window_ != nullptr ? m.variable * batch.extent * n.extent + channel_
                                : flatten({batch.variable, m.variable, n.variable}, {batch.extent, m.extent, n.extent});
  }

  std::vector<plan::Variant> emit(Sym when) {
    // The outermost expression that a library can give.
    Expr result = nullptr;
    LibraryEpilogue epilogue;
    walk({product_.store.value}, [&](Expr expression) {
      if (const auto found = match(expression)) std::tie(result, epilogue) = std::pair(expression, *found);
    });
    if (result == nullptr) {
      result = product_.accumulator;
      if (result->dtype != product_.a->dtype) return {};
    }
    const Expr place = product_.store.place;
    const bool finished = result == product_.store.value && place->index == dense_;
    const Sym count = product_.batch.extent * product_.m.extent * product_.n.extent;
    if (!call({}, epilogue)) return {};
    if (finished) return {{when, {*call(writer_.pointer(task_.slots[place->slot]), epilogue)}}};

    // The rest can work in place where the result has the same type and layout.
    Task rest = task_;
    const bool in_place = place->index == dense_ && place->dtype == result->dtype;
    rest.slots.push_back(in_place ? task_.slots[place->slot] : writer_.temporary(result->dtype, count * when));
    Substitution stored(*rest.pool, {}, {});
    stored.replace(result, rest.pool->load(static_cast<int>(rest.slots.size()) - 1, result->dtype, dense_));
    const Loops loops{.rows = window_ != nullptr ? std::vector{product_.m, product_.batch, product_.n}
                                                 : std::vector{product_.batch, product_.m, product_.n},
                      .store = substituted(product_.store, stored)};
    if (!collect({loops.store.value}, Kind::Product).empty()) return {};
    std::vector<plan::Variant> variants = emit_loops(writer_, {{&rest, loops}});
    for (plan::Variant& variant : variants) {
      variant.when = variant.when & when;
      variant.launches.insert(variant.launches.begin(), *call(writer_.pointer(rest.slots.back()), epilogue));
    }
    return variants;
  }

 private:
  bool is_load_at(Expr expression, Sym offset) const {
    return expression->kind == Kind::Load && expression->dtype == product_.a->dtype && expression->guard == 1 &&
           !(expression->index - offset).varies();
  }

  std::optional<LibraryEpilogue> match(Expr expression) const {
    if (expression->dtype != product_.a->dtype) return std::nullopt;
    LibraryEpilogue epilogue;
    const auto take = [&](ScalarOp op, const std::function<bool(Expr)>& accepts) -> Expr {
      for (int side = 0; side < 2 && expression->is(op); ++side) {
        const Expr other = expression->operands[1 - side];
        if (!accepts(other)) continue;
        expression = expression->operands[side];
        return other;
      }
      return nullptr;
    };
    epilogue.relu = take(ScalarOp::Max, [](Expr other) {
                      return other->kind == Kind::Literal && other->literal == Scalar{};
                    }) != nullptr;
    epilogue.residual = take(ScalarOp::Add, [&](Expr other) { return is_load_at(other, dense_); });
    if (is_half(expression->dtype)) expression = uncast(expression);
    const Expr bias = take(ScalarOp::Add, [&](Expr other) { return is_load_at(uncast(other), channel_); });
    epilogue.bias = bias != nullptr ? uncast(bias) : nullptr;
    return expression == product_.accumulator ? std::optional(epilogue) : std::nullopt;
  }

  // Where the tensor that a load reads starts.
  std::optional<plan::Pointer> start_of(Expr load) const {
    if (load == nullptr) return std::nullopt;
    return first_element(writer_, task_, load);
  }

  std::optional<plan::Matrix> matrix(Expr load, const Axis& rows, const Axis& columns) const {
    std::vector<Sym> strides;
    for (const Axis& axis : {product_.batch, rows, columns}) {
      const auto stride = stride_of(load->index, axis.variable);
      if (!stride || stride->varies()) return std::nullopt;
      strides.push_back(*stride);
    }
    if (columns.extent == 1) strides[2] = strides[1] == 1 ? rows.extent : 1;
    if (rows.extent == 1) strides[1] = strides[2] == 1 ? columns.extent : 1;
    if (strides[1] != 1 && strides[2] != 1) return std::nullopt;
    return plan::Matrix{*start_of(load), strides[0], strides[1], strides[2]};
  }

  std::optional<plan::Launch> call(plan::Pointer out, const LibraryEpilogue& epilogue) const {
    const auto& [batch, m, n, k, a, b, accumulator, store, node] = product_;
    const Target& target = writer_.target();
    if (window_ == nullptr) {
      const auto left = matrix(a, m, k);
      const auto right = matrix(b, k, n);
      if (!left || !right) return std::nullopt;
      return plan::MatmulCall{a->dtype,
                              batch.extent,
                              m.extent,
                              n.extent,
                              k.extent,
                              *left,
                              *right,
                              {out, m.extent * n.extent, n.extent, 1},
                              start_of(epilogue.bias),
                              start_of(epilogue.residual),
                              epilogue.relu,
                              target.matmul_tf32,
                              target.workspace_bytes};
    }
    if (node->rank() > 5 || a->kind != Kind::Load) return std::nullopt;
    plan::ConvolutionCall convolution{a->dtype,
                                      node->operands[0]->shape,
                                      node->operands[1]->shape,
                                      node->shape,
                                      window_->stride,
                                      window_->padding,
                                      window_->dilation,
                                      convolution_input(writer_, task_, product_),
                                      *start_of(b),
                                      out,
                                      start_of(epilogue.bias),
                                      start_of(epilogue.residual),
                                      epilogue.relu,
                                      target.convolution_tf32,
                                      target.workspace_bytes};
    if (node->rank() == 3) {
      for (Shape* shape : {&convolution.x_shape, &convolution.weight_shape, &convolution.out_shape})
        shape->emplace_back(1);
      convolution.stride.push_back(1);
      convolution.padding.push_back(0);
      convolution.dilation.push_back(1);
    }
    return convolution;
  }

  PlanWriter& writer_;
  const Task& task_;
  const Product& product_;
  const op::Convolution* window_;
  Sym channel_;  // Where the bias is read.
  Sym dense_;    // Where a library puts each result.
};

}  // namespace

std::vector<plan::Variant> emit_library_product(PlanWriter& writer, const Task& task, const Product& product,
                                                Sym when) {
  if (!writer.target().real_gpu || !is_float(product.b->dtype) || never(when)) return {};
  return LibraryProduct(writer, task, product).emit(when);
}

}  // namespace kiln::cuda
