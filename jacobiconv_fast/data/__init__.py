"""Readers, preprocessing and splits."""
