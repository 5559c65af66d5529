"""From a file, as people really save it, to frozen specs.

`text` and `yaml` read any file of ours, kubeconfigs and tokens included. This module imports nothing, so
that reading a token does not load a YAML parser.
"""
