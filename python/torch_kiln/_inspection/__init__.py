"""Checks a compiled module against PyTorch, and shows what it does."""
