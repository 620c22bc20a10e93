"""The Python objects that stand for the engine's blocks, streams and statuses."""
