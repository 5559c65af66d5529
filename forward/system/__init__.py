"""All that differs between Linux, macOS and Windows. No other package checks the platform."""
