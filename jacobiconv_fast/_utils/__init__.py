"""Argument checks, limits and the state of a call."""
