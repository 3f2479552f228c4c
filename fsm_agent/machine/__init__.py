"""The table, its guards, the facts and the fold over them. Nothing here does I/O."""
