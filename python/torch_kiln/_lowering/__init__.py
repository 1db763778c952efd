"""Rewrites a `Program` into operators that have converters, and holds the users' own converters."""
