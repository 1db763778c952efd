"""Tools for FX graphs and their symbolic sizes, which all stages of a compile use."""
