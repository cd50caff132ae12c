"""Answers every row of a file, in order, and resumes after a kill. See docs/batch.md."""
