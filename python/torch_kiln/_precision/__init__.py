"""Mixed precision and quantization, on lowered programs."""
