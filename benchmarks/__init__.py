"""Checks and times Kiln beside PyTorch's own compilers. Run `python -m benchmarks --help`."""
