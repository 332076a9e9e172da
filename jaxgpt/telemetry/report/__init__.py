"""One self-contained HTML page about a run, its family, or several side by side. It needs no JAX."""
