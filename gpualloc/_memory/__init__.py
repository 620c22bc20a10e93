"""Copies, page locks and managed memory."""
