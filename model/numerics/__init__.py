"""Numerical building blocks that are independent of the model.

They cover small matrices, fast loops, random numbers, precision, tracing and compilation.
"""
