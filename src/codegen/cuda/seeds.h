#pragma once

#include "schedule/schedule.h"

namespace kiln::cuda {

// Splits off what is added to the product before anything else happens to it: the bias and a residual.
std::optional<std::pair<Product, std::vector<Expr>>> with_seeds(const Product& product, ExprPool& pool);

}  // namespace kiln::cuda
