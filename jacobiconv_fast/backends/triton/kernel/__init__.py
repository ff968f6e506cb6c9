"""The Triton kernel. Importing its modules imports Triton, so only a launch does that.

Loops are `while` loops, because the interpreter cannot run a `range` with a run-time bound.
"""
