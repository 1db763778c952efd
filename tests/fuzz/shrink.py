"""Makes a failing program as small as it will get."""

from dataclasses import replace

from fuzz.programs import NAME, InvalidError, Leaf, Rule, Statement


def _pruned(program):
    """Without what no output depends on."""
    needed, statements = set(program.outputs), []
    for statement in reversed(program.statements):
        if statement.name in needed or Rule.WRITES in statement.rule:
            needed.update(NAME.findall(statement.code))
            statements.insert(0, statement)
    return replace(program, statements=tuple(statements), leaves=tuple(x for x in program.leaves if x.name in needed))


def _renamed(program, old, new):
    def rename(text):
        return NAME.sub(lambda match: new if match[0] == old else match[0], text)

    statements = (Statement(s.name, rename(s.code), s.rule) for s in program.statements if s.name != old)
    return replace(program, statements=tuple(statements), outputs=tuple(map(rename, program.outputs)))


def _at_fixed_sizes(program, sizes):
    leaves = (
        replace(
            leaf, shape=tuple(sizes.get(size, size) for size in leaf.shape), bound=sizes.get(leaf.bound, leaf.bound)
        )
        for leaf in program.leaves
    )
    return replace(program, leaves=tuple(leaves), runs=({},))


def _candidates(program):
    if program.runs[0]:
        yield from (_at_fixed_sizes(program, sizes) for sizes in program.runs[:2])
    if len(program.runs) > 2:
        yield from (replace(program, runs=(program.runs[0], sizes)) for sizes in program.runs[1:])
    for statement in program.statements:
        yield replace(program, outputs=(statement.name,))
    for name in program.outputs:
        yield replace(program, outputs=tuple(other for other in program.outputs if other != name))
    runs = [program.run(sizes) for sizes in program.runs]
    symbols = {tuple(run.sizes[name] for run in runs): name for name in program.runs[0]}
    for statement in reversed(program.statements):
        tensors = [run.values[statement.name] for run in runs]
        shape = [
            each[0] if len(set(each)) == 1 else symbols.get(each)
            for each in zip(*(x.shape for x in tensors), strict=True)
        ]
        if None not in shape:
            leaf = Leaf(f"x{statement.name[1:]}", tensors[0].dtype, tuple(shape))
            yield _renamed(replace(program, leaves=(*program.leaves, leaf)), statement.name, leaf.name)
        yield from (_renamed(program, statement.name, operand) for operand in statement.reads[:2])
    if any(leaf.order for leaf in program.leaves):
        yield replace(program, leaves=tuple(replace(leaf, order=()) for leaf in program.leaves))


def _is_valid(program):
    try:
        return bool(program.statements and program.outputs and [program.run(sizes) for sizes in program.runs])
    except InvalidError:
        return False


def shrink(program, fails):
    """A program for which `fails` holds as well, and that no single cut makes smaller."""
    tried = {str(program)}
    while True:
        for candidate in map(_pruned, _candidates(program)):
            if str(candidate) not in tried and _is_valid(candidate):
                tried.add(str(candidate))
                if fails(candidate):
                    program = candidate
                    break
        else:
            return program
