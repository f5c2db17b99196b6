"""The calling convention: what a caller's arguments mean. Nothing here compiles or runs."""
