"""Counting, checking and recording."""
