"""Readers of input formats: images, masks and annotations."""
