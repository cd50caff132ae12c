"""Runs requests: `frontend` makes them, `scheduler` plans each step, and `runner` computes it."""
