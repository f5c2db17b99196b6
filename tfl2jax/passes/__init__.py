"""Pure functions of graphs."""
