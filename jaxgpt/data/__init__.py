"""Tokenizers, indexed files, sample order and the loader."""
