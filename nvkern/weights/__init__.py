"""Packed weights: their formats, their layout in memory, and the ops that pack and unpack them."""
