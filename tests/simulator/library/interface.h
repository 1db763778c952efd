// What simulated kernels and the simulator know of each other. This and builtins.h stand before each kernel's source.
namespace kiln::simulator {

struct Index {
  unsigned x, y, z;
};

enum class WarpOperation : unsigned char {
  Sync,
  Shuffle,  // `value` of the lane `source`.
  Ballot,   // The lanes whose `value` is not 0.
  Match,    // The lanes with the same `value`.
  LoadMatrices,
  LoadMatricesTransposed,
  MmaHalf,
  MmaBrainFloat,
  MmaTf32,
};

// One lane's part in an instruction that a warp executes together.
struct WarpRequest {
  WarpOperation operation;
  unsigned mask;
  unsigned long long value;
  int source;
  const void* input;  // A matrix's row, or the fragments of a and b.
  void* output;       // The loaded fragments, or the sums.
  unsigned long long result;
};

struct Machine {
  Index thread, block, block_size, grid_size;
  char* dynamic_shared;
  bool waited_for_previous_kernel;

  bool (*barrier)(bool vote);  // Returns whether any thread voted.
  void (*execute)(WarpRequest& request);
  void (*copy_async)(void* shared, const void* global, bool valid);
  void (*commit_copies)();
  void (*wait_for_copies)(int pending);
  unsigned short (*round_to_half)(float value, bool brain_float);
  long long (*nanoseconds)();
};

// A kernel's library gives one of these, under the name of the kernel followed by "_entry".
struct Entry {
  Machine** machine;
  void (*run)(void* const* parameters);
  void* (*shared_anchor)();  // An address among the kernel's __shared__ variables.
  const unsigned* parameter_sizes;
  unsigned parameter_count;
};

}  // namespace kiln::simulator
