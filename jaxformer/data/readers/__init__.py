"""Reads users' files as lines, documents and tables."""
