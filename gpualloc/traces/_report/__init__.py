"""Says where a Trace's memory went."""
