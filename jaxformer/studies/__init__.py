"""Ablations: variants × seeds, and how sure the differences between them are."""
