"""All that differs between Linux, macOS and Windows. No other package asks which of them it runs on."""
