"""The description of what was loaded: the file, its entry points and its weights."""
