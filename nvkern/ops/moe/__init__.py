"""Ops for mixtures of experts."""
