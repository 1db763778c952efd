"""Random programs, compared with PyTorch. `python -m fuzz.hunt --help` tells how to run many."""
