"""The driver table on CUDA. Loaded when the first GPU is asked for."""
