"""A local port that a child process serves, so that it works while the parent's threads cannot run.

`parent` starts the child and follows it, `main` is the child's program, and `link` is what they say to each
other. They share only the child's standard input and output, so this works without `fork`.
"""
