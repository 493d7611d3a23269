"""Signatures, the workflows that are built from them, and turning those into messages."""
