// The CUDA runtime's wheel includes this header but leaves it to the toolkit. Host code needs nothing of it.
