"""Wire formats: bytes to events and back, with no I/O."""
