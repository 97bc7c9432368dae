"""Captions as data: tokens, the vocabulary, readers and batches."""
