// Models repeat their layers and kernels their lanes, so most arithmetic on Syms has been done before.
#pragma once

#include "shape/sym.h"
#include "support/hash.h"

namespace kiln {

// Calls a pure function of two Syms, unless this thread has done so lately with the same ones.
template <auto kFunction>
auto remembered(Sym a, Sym b) {
  struct Entry {
    const SymNode* a = nullptr;
    const SymNode* b = nullptr;
    std::invoke_result_t<decltype(kFunction), Sym, Sym> result{};
  };
  constexpr size_t kEntries = 4096;
  thread_local std::vector<Entry> entries(kEntries);
  Entry& entry = entries[mix(a->hash, b->hash) % kEntries];
  if (entry.a != a.operator->() || entry.b != b.operator->()) entry = {a.operator->(), b.operator->(), kFunction(a, b)};
  return entry.result;
}

}  // namespace kiln
