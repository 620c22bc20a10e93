"""Free ranges: caching, finding, splitting and merging them."""
