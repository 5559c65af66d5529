"""Loads credentials: the apiserver's, from a kubeconfig or a service account, and those of backends."""
