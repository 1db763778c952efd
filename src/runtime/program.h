// A plan and its inner plans, indexed so that a call looks nothing up: every size has a position in one array of
// values, and every storage a position in one array of addresses.
#pragma once

#include <deque>
#include <unordered_map>

#include "plan/plan.h"
#include "runtime/size_program.h"

namespace kiln::runtime {

// Stands for addresses[address] + values[value]. A plain number uses the address that is always null.
struct Word {
  int address = 0;
  int value = 0;
};

struct Routine;

struct Launch {
  // A kernel's first words. Its arguments follow, and then what its tensor maps depend on.
  enum KernelWord : uint8_t { kBlocks, kSharedBytes, kFirstArgument };

  const plan::Launch* source = nullptr;
  const Routine* routine = nullptr;
  int kernel = -1;          // In Program::kernels, or -1 for a library call.
  std::vector<Word> words;  // Everything about the launch that can differ between calls.
  bool uses_caller_memory = false;
  bool uses_unstable_memory = false;  // An output, or an input that is not stable.
};

struct Variant {
  int when = 0;
  std::vector<Launch> launches;
};

struct Work {
  const plan::Work* source = nullptr;
  std::vector<Variant> variants;
};

// Works that follow each other with no decision on the host between them.
struct Sequence {
  int id = 0;
  std::vector<Work> works;
  bool publishes_status = false;
};

struct Step {
  const plan::Step* source = nullptr;  // For a sequence, its first Work.
  Sequence sequence;
  const Routine* first = nullptr;   // A branch's if_true, or a loop's condition.
  const Routine* second = nullptr;  // A branch's if_false, or a loop's body.
};

// What becomes known at the start of a plan or after one of its ReadSize steps.
struct Phase {
  struct Output {
    int index;
    std::vector<int> shape;
  };
  int id = 0;
  std::vector<Word> slots;  // Each slot's address, and its size in bytes.
  std::vector<Output> outputs;
  std::vector<const Requirement*> requirements;
};

// One plan.
struct Routine {
  const plan::Plan* plan = nullptr;
  const std::vector<plan::Check>* checks = nullptr;  // Its own, or else those of the plan around it.
  int first_address = 0;
  std::vector<Phase> phases;
  std::vector<Step> steps;

  int address_of(plan::Storage storage) const;
};

struct Program {
  enum FixedAddress : uint8_t { kNull, kStatus, kHostStatus, kFixedAddresses };

  // The plan must outlive the program.
  explicit Program(const plan::Plan& plan);
  const Routine& main() const { return routines.front(); }

  SizeProgram sizes;
  std::deque<Routine> routines;
  std::vector<const plan::Kernel*> kernels;
  std::unordered_map<Sym, const plan::ReadSize*> reads;  // By the symbol that each gives.
  int address_count = kFixedAddresses;
  int phase_count = 0;
  int sequence_count = 0;
};

// The sizes and addresses of one call.
struct Frame {
  explicit Frame(const Program& program)
      : sizes(&program.sizes), values(program.sizes.initial_values()), addresses(program.address_count) {}

  int64_t& operator[](Sym symbol) { return values[sizes->position(symbol)]; }
  int64_t operator()(Sym size) const { return values[sizes->position(size)]; }
  int64_t operator()(Word word) const {
    return reinterpret_cast<intptr_t>(addresses[word.address]) + values[word.value];
  }
  std::byte* operator()(const Routine& routine, const plan::Pointer& pointer) const {
    return addresses[routine.address_of(pointer.storage)] + (*this)(pointer.byte_offset);
  }
  void evaluate() {
    sizes->evaluate(values);
    ++generation;
  }

  const SizeProgram* sizes;
  std::vector<int64_t> values;
  std::vector<std::byte*> addresses;
  // Changes with any size, and with any address but those of inputs and outputs.
  uint64_t generation = 1;
};

}  // namespace kiln::runtime
