"""The benchmark: `forward` in turns with its peers. Ratios only; nothing passes or fails by the clock."""
