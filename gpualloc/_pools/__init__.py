"""What is built on Pool: the default pools, scratch, Nursery, recordings and snapshots."""
