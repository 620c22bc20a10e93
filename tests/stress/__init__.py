"""Long random runs against one pool, while work on the streams watches every block's bytes.

A block is stamped by work queued on its stream when it is allocated, and verified by work queued just before it is
freed. Nothing waits in between, so memory that is handed out, moved or unmapped too early shows as wrong bytes or a
fault. An operation is one call of a pool, a stack or a buffer; kernels are not counted.

There are two shapes. `threads` uses a small pool in every permitted way at once, and `crowd` keeps up to 100,000 blocks
live from one thread.
"""
