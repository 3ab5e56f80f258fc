"""The Numba code. Each kernel is a serial function of a `Span` and of arguments that `plans` defines.

Kernels work on raw pointers and allocate nothing. A load may run up to a vector past the data that it
needs; a store never does.
"""
