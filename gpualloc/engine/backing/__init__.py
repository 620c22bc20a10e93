"""Memory and addresses from the driver."""
