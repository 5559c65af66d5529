"""One HTTP call to a target, from a caller's arguments to its response. The library and plug-ins share it."""
