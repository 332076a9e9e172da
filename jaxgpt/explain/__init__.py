"""Reading a compiled step: its memory, collectives and time."""
