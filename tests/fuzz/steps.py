"""The steps that programs are made of. One may try anything: what eager PyTorch refuses is taken back."""

import torch

from fuzz.draft import DTYPES, FLOATS, INTEGERS, Draft
from fuzz.programs import Rule

NUMBERS = (*FLOATS, *INTEGERS)
STEPS, WEIGHTS = [], []


def step(weight):
    def register(function):
        STEPS.append(function)
        WEIGHTS.append(weight)
        return function

    return register


def generate(seed):
    """The program of a seed."""
    d = Draft(seed)
    # Each program favours a few kinds of step, which then meet each other often.
    weights = [weight * d.choice([0.3, 1, 1, 4]) for weight in WEIGHTS]
    remaining = d.randint(2, 6)
    while remaining:
        remaining -= d.attempt(d.choices(STEPS, weights)[0])
    return d.finish()


@step(8)
def unary(d, x=None):
    x = x or d.pick(range(7))
    exact = ["{}.relu()", "-{}", "{}.abs()", "{}.clamp(-2, 3)", "{} * 2", "{} + 1", "1 - {}", "{} * 0.5", "~{}"]
    jumps = ["{} > 0", "{} == 1", "{}.floor()", "{}.sign()", "{} % 3", "{} // 2", "{}.isnan()", "{}.logical_not()"]
    smooth = ["{}.tanh()", "{}.sigmoid()", "F.gelu({})", "F.silu({})", "{}.exp()", "{}.sin()", "{} / 3", "F.elu({})"]
    smooth.append("0.5 * {0} * (1 + (0.8 * ({0} + 0.04 * {0} * {0} * {0})).tanh())")
    forms, rule = d.choices([(exact, Rule.EXACT), (jumps, Rule.JUMPS | Rule.TAME), (smooth, Rule.ROUNDS)], [5, 2, 2])[0]
    return d.let(d.choice(forms).format(x), rule)


@step(12)
def binary(d, x=None):
    x = x or d.pick(range(7))
    y = d.like(x.shape, x.dtype if d.chance(0.75) else None)
    forms = ["{} + {}"] * 4 + ["{} - {}", "{} * {}", "{} * {}", "torch.maximum({}, {})", "torch.minimum({}, {})"]
    forms += ["{} < {}", "{} != {}", "{} & {}", "{} ^ {}"]
    # Eager skips the rounding of a 0-d operand of another type on some paths.
    rule = Rule.SUMS if x.dtype != y.dtype and 0 in (x.rank, y.rank) else Rule.EXACT
    return d.let(d.choice(forms).format(*d.sample([x, y], 2)), rule)


@step(3)
def choose(d):
    x = d.pick()
    mask = d.like(x.shape, torch.bool)
    if d.chance(0.5):
        return d.let(f"{x}.masked_fill({mask}, {d.choice([0, 1, 2])})")
    return d.let(f"torch.where({mask}, {x}, {d.like(x.shape, x.dtype)})")


@step(4)
def cast(d):
    dtype = d.choice(DTYPES)
    d.let(f"{d.pick(range(7))}.to({dtype})", Rule.EXACT if dtype.is_floating_point else Rule.TAME)


@step(2)
def count(d):
    x = d.pick()
    axis = d.axis(x)
    positions = d.let(f"torch.arange({x.size(axis)}, device={x}.device)[:{', None' * (x.rank - 1 - axis)}]")
    forms = ["{0} * 2 - 3", "{0} % 3", "{0} // 2", "{0} < {1} // 2", "{1} - {0}", "{0}.flip(0)", "{0}.clamp(1, 4)"]
    forms.append("{0} * 16_000_001 * 61 > {1} * 7 + {0}")  # Past 32 bits.
    d.let(f"{x} {d.choice('+*')} {d.let(d.choice(forms).format(positions, x.size(axis)))}")


def alias(d, x):
    """A view whose elements are distinct, so that it may be written to."""
    d.need(x.rank)
    a, b = d.axis(x), d.axis(x)
    lead, half = ":, " * a, f"{x.size(a)} // 2"
    spans = ["1:", ":-1", "::2", "1::3", "2:5", ":1", "-2:", ":8", "8:", f":{half}", f"{half}:"]
    forms = [f"{x}[{lead}{d.choice(spans)}]"] * 4 + [f"{x}.permute({d.sample(range(x.rank), x.rank)})"] * 2
    forms += [f"{x}.transpose({a}, {b})", f"{x}.select({a}, {d.choice([0, -1, 1, 2])})", f"{x}.unsqueeze({a})"]
    forms += [f"{x}.diagonal({d.randint(-1, 1)}, {a}, {b})", f"{x}.chunk({d.randint(2, 3)}, {a})[{d.randint(-1, 0)}]"]
    return d.let(d.choice(forms))


@step(12)
def view(d):
    alias(d, d.pick())


@step(8)
def reshape(d):
    x = d.pick()
    a, b = sorted((d.axis(x), d.axis(x)))
    forms = [f"{x}.flatten({a}, {b})", f"{x}.flatten()", f"{x}.contiguous()"]
    forms.append(f"{x}.reshape({', '.join(x.size(axis) for axis in d.sample(range(x.rank), x.rank))})")
    if isinstance(x.shape[a], int):
        factor = d.choice([each for each in (1, 2, 3, 4, 8, 16) if x.shape[a] % each == 0])
        forms += [f"{x}.unflatten({a}, {d.sample([factor, x.shape[a] // factor], 2)})"] * 2
    d.let(d.choice(forms), Rule.MAY_COPY)


@step(6)
def rearrange(d):
    x = d.pick()
    axis = d.axis(x)
    amounts = [d.choice([0, 0, 1, 2, 3, -1]) for _ in range(2 * d.randint(1, x.rank))]
    forms = [f"{x}.flip({axis})", f"{x}.roll({d.randint(-3, 3)}, {axis})", f"{x}.tril({d.randint(-1, 1)})"]
    forms += [f"{x}.repeat({[d.choice([1, 1, 2, 3]) for _ in x.shape]})", f"{x}.repeat_interleave(2, {axis})"]
    forms += [f"F.pad({x}, {amounts}, value={d.choice([0, 0, 1])})"] * 2
    forms += [f"F.pad({x}, {[1, 2] * d.randint(1, 2)}, '{d.choice(['reflect', 'replicate', 'circular'])}')"]
    forms += [f"{x}.unfold({axis}, {d.randint(1, 3)}, {d.randint(1, 3)})", f"{x}.expand({d.randint(2, 4)}, *{x}.shape)"]
    forms += [f"F.interpolate({x}, scale_factor=2.0)", f"F.pixel_shuffle({x}, 2)"]
    d.let(d.choice(forms), Rule.MAY_COPY)


@step(6)
def concatenate(d):
    x = d.pick()
    axis, stacks = d.axis(x), d.chance(0.25)
    parts = [x]
    for _ in range(d.choice([1, 1, 1, 2, 4])):
        shape = [d.size(0.2) if i == axis and not stacks and d.chance(0.5) else size for i, size in enumerate(x.shape)]
        parts.append(unary(d, x) if d.chance(0.25) else d.like(shape, x.dtype, broadcasts=False))
    d.shuffle(parts)
    d.let(f"torch.{'stack' if stacks else 'cat'}([{', '.join(map(str, parts))}], {axis})")


@step(10)
def reduce(d):
    x = d.pick()
    axes, keep = d.sample(range(x.rank), d.choice([1, 1, d.randint(1, x.rank)])), d.chance(0.6)
    name, rule = d.choices(
        [("sum", Rule.SUMS), ("amax", Rule.EXACT), ("amin", Rule.EXACT), ("any", Rule.EXACT), ("argmax", Rule.EXACT)]
        + [(name, Rule.SUMS | Rule.ROUNDS) for name in ("mean", "var", "logsumexp")],
        [10, 3, 2, 1, 2, 2, 1, 0.5],
    )[0]
    total = d.let(f"{x}.{name}({axes[0] if name == 'argmax' else axes}, keepdim={keep})", rule)
    if keep and d.chance(0.5):
        d.let(f"{x} {d.choice('-+*')} {total}")


@step(3)
def normalize(d):
    x = d.pick(dtypes=FLOATS)
    forms = [f"{x}.softmax({d.axis(x)})", f"{x}.log_softmax({d.axis(x)})", f"F.group_norm({x}, 2)"]
    if isinstance(x.shape[-1], int) and d.chance(0.5):
        scale = d.leaf(x.shape[-1:], x.dtype, weight=0.8)
        forms = [f"F.{name}({x}, [{x.shape[-1]}], {scale})" for name in ("layer_norm", "rms_norm")]
    d.let(d.choice(forms), Rule.SUMS | Rule.ROUNDS)


@step(2)
def scan(d):
    x = d.pick()
    forms = [("cumsum({})", Rule.SUMS)] * 3 + [("cummax({})[0]", Rule.EXACT), ("cummin({})[1]", Rule.EXACT)]
    form, rule = d.choice(forms)
    d.let(f"{x}.{form.format(d.axis(x))}", rule)


@step(3)
def sort(d):
    x = d.pick(dtypes=NUMBERS)
    axis, down, k = d.axis(x), d.chance(0.5), d.choice([1, 2, 3, 20, 300])
    if d.chance(0.3):
        d.let(f"{x}.topk({k}, {axis}, {down})[0]")
        return
    for part in d.choice([[0], [1], [0, 1]]):
        ordered = d.let(f"{x}.sort(dim={axis}, descending={down}, stable=True)[{part}]")
        if d.chance(0.3):
            d.let(f"{ordered}[{':, ' * axis}:{k}]")


def indices(d, shape, x, axis):
    """Given by the caller, so that a kernel checks them, or else computed."""
    if d.chance(0.6) and not isinstance(x.shape[axis], tuple):
        return d.leaf(shape, torch.int64, "indices", x.shape[axis])
    return d.let(f"{d.like(shape, torch.int64, broadcasts=False)} % {x.size(axis)}")


@step(6)
def gather(d):
    x = d.pick()
    axis, kind = d.axis(x), d.randrange(4)
    if kind == 0:
        shape = [d.size() if i == axis else size for i, size in enumerate(x.shape)]
        d.let(f"{x}.gather({axis}, {indices(d, shape, x, axis)})")
    elif kind == 1:
        d.let(f"{x}.index_select({axis}, {indices(d, [d.size()], x, axis)})")
    else:
        shape = [d.size() for _ in range(d.randint(0, 2))] or [1]
        chosen = {axis, d.axis(x)} if kind == 2 else {axis}
        parts = [str(indices(d, shape, x, i)) if i in chosen else ":" for i in range(x.rank)]
        d.let(f"{x}[{', '.join(parts)}]")


@step(4)
def scatter(d, x=None, suffix=""):
    x = x or d.pick()
    axis, kind = d.axis(x), d.randrange(5)
    shape = [d.size() if i == axis else size for i, size in enumerate(x.shape)]
    rule = Rule.JUMPS | (Rule.WRITES if suffix else Rule.EXACT)
    # Where indices repeat, only a combination or one constant has a single result.
    if kind == 0:
        return d.let(f"{x}.index_fill{suffix}({axis}, {indices(d, [shape[axis]], x, axis)}, 1)", rule)
    updates = d.like(shape, x.dtype, broadcasts=False)
    if kind == 1:
        places = d.let(f"torch.arange({updates.size(axis)}, device={x}.device).flip(0)")
        return d.let(f"{x}.index_copy{suffix}({axis}, {places}, {updates})", rule)
    if kind == 2:
        return d.let(
            f"{x}.index_add{suffix}({axis}, {indices(d, [shape[axis]], x, axis)}, {updates})", rule | Rule.SUMS
        )
    how = d.choice(["sum", "sum", "amax", "amin"])
    return d.let(
        f"{x}.scatter_reduce{suffix}({axis}, {indices(d, shape, x, axis)}, {updates}, '{how}')", rule | Rule.SUMS
    )


@step(7)
def write(d):
    whole = d.pick()
    if d.chance(0.3):
        whole = d.let(f"{whole}.clone()")
    part = whole
    for _ in range(d.choice([0, 1, 1, 2])):
        part = alias(d, part)
    if part.rank and d.chance(0.25):
        scatter(d, part, "_")
    else:
        source = d.like(part.shape, part.dtype)
        if source.name in (whole.name, part.name):
            source = d.let(f"{part}.flip(0)")
        forms = ["add_({})", "add_({})", "copy_({})", "copy_({})", "mul_({})", "fill_(1)", "relu_()", "sub_(1)"]
        d.let(f"{part}.{d.choice(forms).format(source)}", Rule.WRITES)
    if d.chance(0.7):
        d.choice([unary, binary])(d, whole)


def epilogue(d, y):
    for finish in (binary, unary):
        if d.chance(0.45):
            y = finish(d, y)


@step(5)
def linear(d):
    x = d.pick(dtypes=FLOATS)
    for _ in range(d.choice([1, 1, 1, 2, 3])):
        width = d.choice([d.size(0), 8, 32, 64])
        weight = d.leaf([width, x.shape[-1]], x.dtype, weight=0.8)
        bias = d.leaf([width], x.dtype, weight=0.8) if d.chance(0.6) else None
        epilogue(d, d.let(f"F.linear({x}, {weight}, {bias})", Rule.SUMS))


@step(5)
def matmul(d):
    x = d.pick(dtypes=(*FLOATS, torch.int32) if d.chance(0.2) else FLOATS)
    if x.rank > 1 and d.chance(0.35):
        code = d.choice([f"{x} @ {x}.mT", f"{x}.mT @ {x}"])
    else:
        batch = [size if d.chance(0.8) else 1 for size in x.shape[d.randint(0, 1) : -2]]
        code = f"{x} @ {d.like([*batch, x.shape[-1], d.size()], x.dtype, broadcasts=False)}"
    y = d.let(code, Rule.SUMS)
    if y.rank > 1 and d.chance(0.15):
        count = [d.size(0)]
        y = d.let(f"{y}[..., {indices(d, count, y, -2)}, {indices(d, count, y, -1)}]")
    epilogue(d, y)


def images(d):
    if d.chance(0.5):
        return d.pick([3, 4, 4, 5], FLOATS)
    pixels = [d.choice([*d.symbols, 4, 7, 8, 12, 14]) for _ in range(d.choice([1, 2, 2, 2, 2, 3]))]
    return d.leaf([d.choice([*d.symbols, 1, 2]), d.choice([1, 3, 4, 8, 16, 64]), *pixels], d.choice(FLOATS), weight=0)


@step(5)
def convolve(d):
    x = images(d)
    channels, rank = x.shape[1], x.rank - 2
    d.need(isinstance(channels, int) and 0 < channels <= 128)
    groups = d.choice([1, 1, 1, channels, 2])
    window, stride, padding, dilation = (
        [d.choice(options)] * rank if d.chance(0.7) else d.choices(options, k=rank)
        for options in ([1, 2, 3, 3, 4], [1, 1, 2, 2, 4], [0, 0, 1, 1, 2], [1, 1, 1, 2])
    )
    filters = d.choice([1, 1, 2] if groups == channels > 1 else [1, 3, 8, 16, 32, 64]) * groups
    bias = d.leaf([filters], x.dtype, weight=0.9) if d.chance(0.5) else None
    if d.chance(0.12):
        weight = d.leaf([channels, filters // groups, *window], x.dtype, weight=0.8)
        code = f"F.conv_transpose{rank}d({x}, {weight}, {bias}, {stride}, {padding}, 0, {groups}, {dilation})"
    else:
        weight = d.leaf([filters, channels // groups, *window], x.dtype, weight=0.8)
        code = f"F.conv{rank}d({x}, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})"
    # A batch norm is folded into the weights, which are then no longer whole numbers.
    normalizes = d.chance(0.2)
    y = d.let(code, Rule.SUMS | Rule.ROUNDS if normalizes else Rule.SUMS)
    if normalizes:
        mean, variance = (d.leaf([filters], x.dtype, fill, weight=1) for fill in ("whole", "positive"))
        y = d.let(f"F.batch_norm({y}, {mean}, {variance}, {variance}, {mean})", Rule.ROUNDS)
    epilogue(d, y)


@step(2)
def pool(d):
    x = images(d)
    window = d.randint(1, 3)
    options = f"{x.rank - 2}d({x}, {window}, {d.randint(1, 3)}, {d.randint(0, window // 2)}, ceil_mode={d.chance(0.3)})"
    if d.chance(0.5):
        d.let(f"F.max_pool{options}")
    else:
        adaptive = f"F.adaptive_avg_pool{x.rank - 2}d({x}, {window})"
        d.let(d.choice([f"F.avg_pool{options}", adaptive]), Rule.SUMS | Rule.ROUNDS)


def written_out(d, q, k, v, mask):
    """It is one statement, since its scores are not finite on the way."""
    scores = d.choice([f"({q} @ {k}.mT / 4)", f"({q} * 0.125 @ {k}.mT)", f"({q} @ {k}.mT * 0.3)"])
    hidden = d.choice(["-torch.inf", -1e4, torch.finfo(q.dtype).min])
    if mask and mask.dtype == torch.bool:
        scores = d.choice([f"{scores}.masked_fill({mask}, {hidden})", f"torch.where({mask}, {scores}, {hidden})"])
    elif mask:
        scores = f"({scores} + {mask})"
    if d.chance(0.4):
        future = f"torch.ones({q.size(2)}, {k.size(2)}, dtype=torch.bool, device={q}.device).triu(1)"
        scores = f"{scores}.masked_fill({future}, {hidden})"
    return f"{scores}.softmax(-1) @ {v}"


@step(2.5)
def attend(d):
    dtype, depth, heads = d.choice(FLOATS), d.choice([8, 16, 64, 64, 128, 5]), d.choice([1, 2])
    batch, queries, keys, shared = d.choice([*d.symbols, 1, 2]), d.size(), d.size(), d.choice([1, 1, 2])
    d.need(all(isinstance(length, str) or 0 < length < 300 for length in (queries, keys)))
    q = d.let(f"{d.leaf([batch, queries, heads * shared, depth], dtype, 'real', weight=0)}.transpose(1, 2)")
    k, v = (d.leaf([batch, heads, keys, depth], dtype, "real", weight=0.1) for _ in range(2))
    kind = d.choice([None, None, torch.bool, dtype])
    mask = kind and d.like([batch, 1, queries, keys], kind)
    if shared == 1 and d.chance(0.6):
        d.let(written_out(d, q, k, v, mask), Rule.SUMS | Rule.ROUNDS)
        return
    options = f"{mask}, is_causal={not mask and d.chance(0.5)}, enable_gqa={shared > 1}"
    d.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {options})", Rule.SUMS | Rule.ROUNDS)


@step(1.5)
def bag(d):
    table, length = d.pick([2], FLOATS), d.size()
    chosen, offsets = indices(d, [length], table, 0), d.leaf([d.size()], torch.int64, "offsets", length)
    d.need(all(run.values[offsets.name].numel() for run in d.runs))
    mode, rule = d.choice([("sum", Rule.SUMS), ("mean", Rule.SUMS | Rule.ROUNDS), ("max", Rule.TAME)])
    epilogue(d, d.let(f"F.embedding_bag({chosen}, {table}, {offsets}, mode='{mode}')", rule))


@step(0.7)
def compact(d):
    """Its size depends on data, so it is given a fixed one again at once."""
    x = d.pick()
    mask = d.like(x.shape, torch.bool, broadcasts=False)
    d.let(d.choice([f"{x}[{mask}].sum()", f"{mask}.nonzero().sum(0)", f"{x}[{mask}].cumsum(0).sum()"]), Rule.SUMS)
