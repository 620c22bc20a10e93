"""The lock, the context, the process's pools, fork, exit and failures."""
