"""The engine's statuses and the driver's streams, as Python sees them."""
