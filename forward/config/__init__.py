"""Loads a config file: validates its keys, and builds the frozen specs that the rest of the code uses."""
