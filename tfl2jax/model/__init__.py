"""The public API: loading, calling and batching a model."""
