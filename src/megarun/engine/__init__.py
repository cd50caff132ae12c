"""Token ids in, token ids out: scheduling on the host, and running steps on a device."""
