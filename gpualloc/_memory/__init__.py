"""Copies, page locks, managed memory, and pages that processes share.

Python raises KeyboardInterrupt between any two lines of Python code, but never inside compiled code. So the .py files
here check and plan, and change nothing that would have to be undone. Each change is one call into a .pyx file, which
must run no Python code until it is complete.
"""
