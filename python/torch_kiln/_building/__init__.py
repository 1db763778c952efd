"""From lowered programs to a `Model`: variants, partitioning and engines."""
