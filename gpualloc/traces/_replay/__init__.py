"""Runs a Trace through a pool."""
