"""Errors, sizes and plain records. Imports nothing else of gpualloc."""
