"""Conversations: from a file, through a chat template, to packed rows."""
