"""The public surface: `load`, and the `Model` that it returns."""
