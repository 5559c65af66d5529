"""From a kubeconfig, a pod's service account or a plugin to an apiserver's address and a login."""
