"""What a Pool does in plain Python: its settings, the default pools, the files that it writes, and its idle watch."""
