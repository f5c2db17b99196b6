"""Compiles and runs bound calls. `runner.Runner.run` is the way in."""
