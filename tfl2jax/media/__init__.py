"""Pictures and sound in files, to rows of a table."""
