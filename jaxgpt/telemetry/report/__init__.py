"""One self-contained HTML page about a run, or several side by side. It reads workdirs, and needs no JAX."""
