"""Ways to reach one endpoint: port-forward, the apiserver's /proxy path, and directly."""
