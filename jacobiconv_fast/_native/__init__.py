"""Loads the native libraries, and describes their calls."""
