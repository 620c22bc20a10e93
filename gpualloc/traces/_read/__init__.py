"""Turns a file of either format into a Trace."""
