"""Device-specific execution: int8, oneDNN and CUDA graphs."""
