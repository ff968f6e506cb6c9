"""The native vector kernel in csrc/cpu."""
