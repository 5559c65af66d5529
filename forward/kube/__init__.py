"""The apiserver: credentials, requests, list and watch. The only place that imports `kubernetes`."""
