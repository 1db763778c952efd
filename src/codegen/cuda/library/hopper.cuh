// Hopper's own instructions: barriers in shared memory, the tensor copy engine (TMA), clusters and wgmma.
// The simulator has none of them.
#if __CUDA_ARCH__ == 900
namespace kiln {

struct alignas(64) TensorMap {
  u64 words[16];
};

KILN_INLINE int cluster_size() {
  int blocks = 0;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}
// A barrier in two halves. It orders no data, and only tells that all blocks have started and set up their Barriers.
KILN_INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KILN_INLINE void wait_in_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
KILN_INLINE u32 address_in_block(const void* shared, u32 rank) {
  u32 address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// Completes a phase when enough threads have arrived and all expected bytes have landed.
struct Barrier {
  u64 state;

  KILN_INLINE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  static KILN_INLINE void publish_initialization() {
    asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
  }
  KILN_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  KILN_INLINE void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }
  // Stores 4, 8 or 16 bytes in a block of the cluster, where they count toward that block's copy of this barrier.
  template <class T>
  KILN_INLINE void send(u32 rank, const void* place, const T& value) {
    const u32 to = address_in_block(place, rank);
    const u32 done = address_in_block(this, rank);
    struct Words {
      u32 at[sizeof(T) / 4];
    };
    const auto [words] = bitcast<Words>(value);
#define KILN_SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
    if constexpr (sizeof(T) == 4) {
      asm volatile(KILN_SEND ".b32 [%0], %2, [%1];" ::"r"(to), "r"(done), "r"(words[0]) : "memory");
    } else if constexpr (sizeof(T) == 8) {
      asm volatile(KILN_SEND ".v2.b32 [%0], {%2, %3}, [%1];" ::"r"(to), "r"(done), "r"(words[0]), "r"(words[1])
                   : "memory");
    } else {
      asm volatile(KILN_SEND ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(done), "r"(words[0]), "r"(words[1]),
                   "r"(words[2]), "r"(words[3])
                   : "memory");
    }
  }
  KILN_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  KILN_INLINE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// For a thread that has written shared memory which TMA or wgmma will use next.
KILN_INLINE void order_before_tensor_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
KILN_INLINE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

#define KILN_TENSOR_COPY(rank, options) \
  "cp.async.bulk.tensor." #rank "d.shared::cluster.global" options ".mbarrier::complete_tx::bytes"

KILN_INLINE void load_box(void* shared, Barrier* done, const TensorMap* map, int x, int y) {
  asm volatile(KILN_TENSOR_COPY(2, "") " [%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(shared)), "l"(map),
               "r"(shared_address(done)), "r"(x), "r"(y)
               : "memory");
}

KILN_INLINE void load_box(void* shared, Barrier* done, const TensorMap* map, int x, int y, int z, int w) {
  asm volatile(KILN_TENSOR_COPY(4, "") " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(shared)), "l"(map),
               "r"(shared_address(done)), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

// A box of five dimensions that starts at 0 in the middle three.
KILN_INLINE void load_deep_box(void* shared, Barrier* done, const TensorMap* map, int x, int last) {
  asm volatile(KILN_TENSOR_COPY(5, "") " [%0], [%1, {%3, %5, %5, %5, %4}], [%2];" ::"r"(shared_address(shared)),
               "l"(map), "r"(shared_address(done)), "r"(x), "r"(last), "r"(0)
               : "memory");
}
// The same into both blocks of a cluster of two.
KILN_INLINE void share_deep_box(void* shared, Barrier* done, const TensorMap* map, int x, int last) {
  asm volatile(KILN_TENSOR_COPY(5, "") ".multicast::cluster [%0], [%1, {%3, %5, %5, %5, %4}], [%2], %6;" ::"r"(
                   shared_address(shared)),
               "l"(map), "r"(shared_address(done)), "r"(x), "r"(last), "r"(0), "h"(u16{3})
               : "memory");
}

// One tap of a convolution, for a run of output pixels whose first window has its corner at (x, y).
KILN_INLINE void load_pixels(void* shared, Barrier* done, const TensorMap* map, int channel, int x, int y, int image,
                             int tap_x, int tap_y) {
  asm volatile(
      KILN_TENSOR_COPY(4, ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared_address(shared)),
      "l"(map), "r"(shared_address(done)), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(static_cast<u16>(tap_x)),
      "h"(static_cast<u16>(tap_y))
      : "memory");
}

// Describes rows of 128 bytes as TMA swizzles them. Adding 2 moves on by 16 elements.
KILN_INLINE u64 matrix_descriptor(const void* tile) {
  return (shared_address(tile) & 0x3ffff) >> 4 | u64{64} << 16 | u64{64} << 32 | u64{1} << 62;
}
KILN_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KILN_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
KILN_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
// Keeps the compiler from touching sums before the products that write them have been waited for.
template <int kCount>
KILN_INLINE void pin(float (&sums)[kCount][4]) {
#pragma unroll
  for (auto& four : sums) asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])::"memory");
}

template <int kCount>
KILN_INLINE void pin(int (&sums)[kCount][4]) {
#pragma unroll
  for (auto& four : sums) asm volatile("" : "+r"(four[0]), "+r"(four[1]), "+r"(four[2]), "+r"(four[3])::"memory");
}

template <int kRegisters>
KILN_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
KILN_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

KILN_INLINE void sync_warpgroup() { asm volatile("bar.sync 1, 128;" ::: "memory"); }
// One warpgroup waits at a numbered barrier until another has passed it.
KILN_INLINE void wait_for_turn(int barrier) { asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory"); }
KILN_INLINE void give_turn(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory"); }

}  // namespace kiln
#endif
