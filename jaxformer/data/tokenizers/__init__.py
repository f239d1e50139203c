"""Builds, loads and runs tokenizers."""
