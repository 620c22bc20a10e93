"""Stream order: who may still use a range, and how to wait for them."""
