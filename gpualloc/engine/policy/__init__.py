"""What to do when nothing fits, and how much may be reserved."""
