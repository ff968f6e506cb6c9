"""Runs the GPU kernels' source on the CPU. This checks indexing and barriers, not hardware."""
