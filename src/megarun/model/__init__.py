"""One decoder, and the configuration that makes it any of the supported architectures."""
