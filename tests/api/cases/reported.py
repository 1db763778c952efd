"""Small programs written for the kinds of fault that users report against PyTorch inference compilers."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from cases.case import Case, T, case, flags, ints, rand


@case("int_tensor_float_scalar", source="pytorch/TensorRT#4520")
def _():
    # A float scalar promotes an integer tensor and keeps its fraction; bool with bool stays bool.
    class M(torch.nn.Module):
        def forward(self, n, a, b):
            return n * 0.25, 1.5 - n, n >= 2.5, n / 4, torch.cat([a, b]), torch.where(n > 0, a, b)

    return Case(M(), runs=[(T([2, 3, -1, 0, 7]), flags(5), flags(5)), (ints(-9, 9, 5), flags(5), flags(5))])


@case("int64_remainder_of_large_ids", source="pytorch/TensorRT#3230")
def _():
    # Remainder and division of ids beyond 2**53 are exact, with the right sign.
    class M(torch.nn.Module):
        def forward(self, ids):
            return ids % 1000003, torch.fmod(ids, 1000003), ids // 1000003

    return Case(M(), runs=[(T([2**62 + 11, -(2**61) - 5, 2**53 + 1, 2**31]),), (ints(-(2**62), 2**62, 4),)])


@case("index_outputs_stay_int64", source="pytorch/TensorRT#1382")
def _():
    # Indices are int64 wherever they go, so a consumer on either side of a fallback accepts them.
    class M(torch.nn.Module):
        def forward(self, x):
            best = x.argmax(1, keepdim=True)
            return best, best * 2**33, x.scatter(1, best, -9.5), x.gather(1, x.topk(2).indices)

    return Case(M(), runs=[(rand(3, 7),), (rand(3, 7),)])


@case("counting_reductions_widen", source="pytorch/TensorRT#4511")
def _():
    # Sums and running sums of bool or int32 are exact int64 unless a dtype is given.
    class M(torch.nn.Module):
        def forward(self, keep, n):
            return keep.cumsum(1) - 1, keep.sum(1), n.cumsum(1), n.sum(), keep.cumsum(0, dtype=torch.float32)

    def make(length):
        return flags(2, length), ints(2**30, 2**31 - 1, 2, length).int()

    s = Dim("s", min=1, max=64)
    return Case(M(), runs=[make(6), make(1), make(37)], dynamic_shapes=({1: s}, {1: s}))


@case("half_layer_norm_large_values", source="NVIDIA/TensorRT#2564")
def _():
    # The result is finite and right although the squares of the inputs overflow float16.
    class M(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.LayerNorm(48).half()

        def forward(self, x):
            return self.norm(x)

    return Case(M(), runs=[(rand(4, 48).half(),), ((rand(4, 48) * 4000).half(),)])


@case("explicit_float32_island", source="pytorch/TensorRT#2730")
def _():
    # A cast to float32 that the author wrote is honoured, so the mean square does not overflow.
    class M(torch.nn.Module):
        def forward(self, x):
            wide = x.to(torch.float32)
            return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(torch.float16)

    return Case(M(), runs=[(rand(3, 32).half(),), ((rand(3, 32) * 9000).half(),), (torch.zeros(3, 32).half(),)])


@case("attention_scale_and_causal", source="NVIDIA/TensorRT#4333")
def _():
    # Fused attention honours a custom scale, and causal masking when query and key lengths differ.
    class M(torch.nn.Module):
        def forward(self, q, k, v):
            attend = F.scaled_dot_product_attention
            return attend(q, k, v, scale=0.9), attend(q, k, v, is_causal=True)

    def make(nq, nk):
        return rand(2, 2, nq, 8), rand(2, 2, nk, 8), rand(2, 2, nk, 8)

    nq, nk = Dim("nq", min=1, max=32), Dim("nk", min=1, max=32)
    return Case(M(), runs=[make(4, 6), make(1, 9), make(13, 13)], dynamic_shapes=({2: nq}, {2: nk}, {2: nk}))


@case("reshape_with_two_dynamic_dims", source="pytorch/TensorRT#1115")
def _():
    # Views computed from two dynamic sizes are right for every size, including 1.
    class M(torch.nn.Module):
        def forward(self, x):
            b, s, _ = x.shape
            heads = x.view(b, s, 3, 4).transpose(1, 2).softmax(-1)
            return heads.flatten(0, 1), x.reshape(b * s, -1).sum(1)

    return Case(
        M(),
        runs=[(rand(2, 5, 12),), (rand(1, 1, 12),), (rand(7, 3, 12),)],
        dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),
    )


@case("expand_to_dynamic_length", source="pytorch/TensorRT#3140")
def _():
    # expand mixes -1 with a size read from another input; a mask from arange follows that size.
    class M(torch.nn.Module):
        def forward(self, user, items, counts):
            n = items.shape[1]
            score = (user[:, None].expand(-1, n, -1) * items).sum(-1)
            return torch.where(torch.arange(n, device=items.device) < counts[:, None], score, -1e4)

    def make(b, n):
        return rand(b, 4), rand(b, n, 4), ints(0, n + 1, b)

    b, n = Dim("b", min=1, max=16), Dim("n", min=1, max=32)
    return Case(M(), runs=[make(3, 5), make(1, 20), make(8, 1)], dynamic_shapes=({0: b}, {0: b, 1: n}, {0: b}))


@case("split_by_dynamic_sizes", source="pytorch/TensorRT#3347")
def _():
    # A dynamic axis can be split at positions that are themselves dynamic sizes.
    class M(torch.nn.Module):
        def forward(self, a, b):
            joined = torch.cat([a, b]).softmax(0)
            first, second = joined.split([b.shape[0], a.shape[0]])
            return first * b, second - a

    return Case(
        M(),
        runs=[(rand(3, 2), rand(5, 2)), (rand(9, 2), rand(2, 2)), (rand(4, 2), rand(4, 2))],
        dynamic_shapes=({0: Dim("a", min=2, max=32)}, {0: Dim("b", min=2, max=32)}),
    )


@case("derived_dimension", source="pytorch/pytorch#137748")
def _():
    # A symbol that appears in the inputs only as a multiple is recovered at run time.
    class M(torch.nn.Module):
        def forward(self, x):
            groups = x.shape[0] // 3
            return x.reshape(groups, 3, 2).amax(1) / groups

    return Case(M(), runs=[(rand(n, 2),) for n in (12, 6, 27)], dynamic_shapes=({0: 3 * Dim("g", min=2, max=10)},))


@case("resize_with_dynamic_height_width", source="pytorch/TensorRT#2617")
def _():
    # Down- and upsampling meet the skip connection again at odd and even image sizes.
    class M(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.down = torch.nn.Conv2d(2, 8, 3, stride=2, padding=1)

        def forward(self, x):
            up = F.pixel_shuffle(self.down(x), 2)
            return x + F.interpolate(up, size=x.shape[2:], mode="bilinear")

    return Case(
        M(),
        runs=[(rand(1, 2, 8, 12),), (rand(1, 2, 7, 9),), (rand(1, 2, 16, 5),)],
        dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
    )


@case("boolean_mask_rows", source="pytorch/TensorRT#2024")
def _():
    # A boolean index selects rows (some, none, all); it is never read as the integers 0 and 1.
    class M(torch.nn.Module):
        def forward(self, boxes, score):
            kept = boxes[score > 0]
            return kept * 2, kept.sum(0)

    return Case(M(), runs=[(rand(6, 4), rand(6)), (rand(6, 4), -torch.ones(6)), (rand(6, 4), torch.ones(6))])


@case("cond_on_tensor_value", source="pytorch/TensorRT#3923")
def _():
    # The branch is chosen on each call from the data, not fixed by the export example.
    class M(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.mean() > 0, lambda t: t.softmax(-1), lambda t: t.abs() + 2, (x,))

    return Case(M(), runs=[(rand(3, 4) + 5,), (rand(3, 4) - 5,), (rand(3, 4) + 5,)])


@case("embedding_bag_dynamic_bags", source="pytorch/TensorRT#3683")
def _():
    # The numbers of ids and of bags vary independently; empty bags give zeros in every mode.
    class M(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(rand(12, 4))

        def forward(self, ids, starts):
            return tuple(F.embedding_bag(ids, self.table, starts, mode=m) for m in ("sum", "mean", "max"))

    return Case(
        M(),
        runs=[
            (ints(0, 12, 7), T([0, 2, 5])),
            (ints(0, 12, 11), T([0, 0, 4, 4, 11])),
            (ints(0, 12, 3), T([0, 1])),
        ],
        dynamic_shapes=({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),
    )


@case("index_put_accumulates_duplicates", source="pytorch/TensorRT#4143")
def _():
    # Updates to a repeated index add up, for any number of updates.
    class M(torch.nn.Module):
        def forward(self, base, rows, updates):
            return base.index_put((rows,), updates, accumulate=True), base.index_add(0, rows, updates, alpha=2)

    n = Dim("n", min=2, max=64)
    return Case(
        M(),
        runs=[(rand(5, 3), r, rand(len(r), 3)) for r in (T([4, 0, 2]), T([1, 1, 1, 1]), ints(0, 5, 30))],
        dynamic_shapes=(None, {0: n}, {0: n}),
    )


@case("scatter_add_collisions", source="NVIDIA/TensorRT#3750")
def _():
    # Scatter with a reduction combines colliding updates instead of keeping the last one.
    class M(torch.nn.Module):
        def forward(self, base, slots, src):
            return base.scatter_add(1, slots, src), base.scatter_reduce(1, slots, src, "amax", include_self=False)

    def make(n):
        return rand(2, 4), ints(0, 3, 2, n), rand(2, n)

    n = Dim("n", min=2, max=64)
    return Case(M(), runs=[make(6), make(2), make(25)], dynamic_shapes=(None, {1: n}, {1: n}))


@case("sort_and_topk_beyond_3840", source="NVIDIA/TensorRT#4244")
def _():
    # Sorting a dynamic axis and top-k have no size cap; values are distinct, so indices are unique.
    class M(torch.nn.Module):
        def forward(self, x):
            top = x.topk(4100)
            return top.values, top.indices, x.argsort()

    return Case(
        M(),
        runs=[(torch.randperm(n).float() - 2000,) for n in (4500, 4200, 6001)],
        dynamic_shapes=({0: Dim("n", min=4200, max=8192)},),
    )


@case("negative_padding_crops", source="pytorch/TensorRT#2079")
def _():
    # Negative padding crops, alone or mixed with positive padding; other modes follow a dynamic width.
    class M(torch.nn.Module):
        def forward(self, x):
            return (
                F.pad(x, (-1, -2, -1, 0)),
                F.pad(x, (3, -2, -1, 2), value=1.5),
                F.pad(x, (2, 1, 0, 3), mode="reflect"),
                F.pad(x, (1, 2, 2, 0), mode="circular"),
            )

    return Case(M(), runs=[(rand(1, 2, 5, w),) for w in (8, 6, 13)], dynamic_shapes=({3: Dim("w", min=6, max=32)},))


@case("transposed_conv_output_padding", source="pytorch/TensorRT#3344")
def _():
    # output_padding adds computed cells on one side only, also with groups and dilation.
    class M(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.ConvTranspose2d(
                4, 6, 3, stride=(3, 2), padding=(1, 0), output_padding=(2, 1), groups=2, dilation=(1, 2)
            )

        def forward(self, x):
            return self.up(x)

    return Case(M(), runs=[(rand(2, 4, 3, 5),), (rand(2, 4, 3, 5),)])


@case("unsupported_op_in_dynamic_graph", source="pytorch/TensorRT#1113")
def _():
    # Operators likely to fall back (complex FFT) work between compiled parts while the batch varies.
    class M(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = torch.nn.Linear(6, 8), torch.nn.Linear(5, 3)

        def forward(self, x):
            spectrum = torch.fft.rfft(self.before(x).tanh()).abs()
            return self.after(spectrum).reshape(x.shape[0] * 3)

    return Case(
        M(),
        runs=[(rand(b, 6),) for b in (4, 1, 10)],
        dynamic_shapes=({0: Dim("b", min=1, max=16)},),
        may_fall_back=True,
    )


@case("rank_zero_inputs_and_outputs", source="pytorch/TensorRT#2187")
def _():
    # 0-d tensors go in and come out with rank 0, not as vectors of one element.
    class M(torch.nn.Module):
        def forward(self, step, gain, x):
            return step + 1, (x * gain).amax(), x * step

    return Case(M(), runs=[(T(4), T(0.5), rand(2, 3)), (T(-9), T(3.0), rand(2, 3))])


@case("size_returned_as_int", source="pytorch/TensorRT#4677")
def _():
    # A returned size is a Python int that follows the input, not a tensor.
    class M(torch.nn.Module):
        def forward(self, x):
            return x.mean(0), x.shape[0], x.numel() + 1

    return Case(M(), runs=[(rand(n, 3),) for n in (4, 9, 2)], dynamic_shapes=({0: Dim("n", min=2, max=16)},))


@case("strided_inputs", source="pytorch/pytorch#122784")
def _():
    # Inputs laid out unlike the example (channels-last, transposed, stepped, offset, expanded) are read right.
    class M(torch.nn.Module):
        def forward(self, x):
            return (x * x.sigmoid()).sum(-1), x + 1

    return Case(
        M(),
        runs=[
            (rand(2, 3, 4, 5),),
            (rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),),
            (rand(2, 3, 5, 4).transpose(2, 3),),
            (rand(2, 3, 4, 11)[..., 1::2],),
            (rand(121)[1:].view(2, 3, 4, 5),),
            (rand(1, 3, 1, 5).expand(2, 3, 4, 5),),
        ],
    )


@case("nested_containers", source="pytorch/TensorRT#428")
def _():
    # Nested dicts, lists and tuples keep their structure on the way in and out, None included.
    class M(torch.nn.Module):
        def forward(self, batch, pair):
            low, high = batch["levels"]
            return {"sum": low + pair[0], "parts": [high * batch["gain"], (pair[1].relu(), None)]}

    def make():
        return {"levels": [rand(2, 3), rand(4)], "gain": rand(1)}, (rand(2, 3), rand(5))

    return Case(M(), runs=[make(), make()])


@case("keyword_arguments", source="pytorch/TensorRT#2970")
def _():
    # Keyword tensors bind by name, not by position, next to non-tensor keywords and defaults.
    class M(torch.nn.Module):
        def forward(self, x, shift=None, gain=None, extra=None, *, negate=False):
            y = x * gain + shift
            y = y if extra is None else y + extra
            return -y if negate else y

    return Case(M(), runs=[(rand(2, 4),), (rand(2, 4),)], kwargs={"negate": True, "gain": rand(4), "shift": rand(4)})


@case("caller_cache_updated_in_place", source="pytorch/TensorRT#4251")
def _():
    # A write into the caller's cache is visible to the caller and to the next call.
    class M(torch.nn.Module):
        def forward(self, cache, position, entry):
            cache.index_copy_(2, position, entry)
            return cache.sum(2)

    cache = torch.zeros(1, 2, 6, 4)
    return Case(M(), runs=[(cache, T([p]), rand(1, 2, 1, 4)) for p in (0, 1, 5, 1)])


@case("mutated_buffer_returned", source="pytorch/TensorRT#4694")
def _():
    # Buffers carry state across calls and one may be returned (that output aliases the buffer, as in eager).
    class M(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.zeros(3, 4))
            self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

        def forward(self, x):
            self.window.copy_(torch.cat([self.window[1:], x[None]]))
            self.calls.add_(1)
            return self.window.sum(0) / self.calls, self.window

    return Case(M(), runs=[(rand(4),) for _ in range(5)])


@case("constant_output_is_fresh", source="pytorch/TensorRT#4466")
def _():
    # A folded constant is returned in fresh memory.
    class M(torch.nn.Module):
        def forward(self, x):
            return torch.full((2, 3), 0.5, device=x.device), x.exp()

    return Case(M(), runs=[(rand(2, 3),) for _ in range(3)])


@case("earlier_outputs_survive", source="pytorch/pytorch#148439")
def _():
    # Outputs keep their values after later calls.
    class M(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(5, 5)

        def forward(self, x):
            return self.layer(x).sigmoid()

    return Case(M(), runs=[(rand(b, 5),) for b in (3, 3, 8, 3, 3)], dynamic_shapes=({0: Dim("b", min=1, max=8)},))
