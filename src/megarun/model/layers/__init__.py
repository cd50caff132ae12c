"""The kinds of sublayer. Each file declares one kind's config, weights and cache, and runs it."""
