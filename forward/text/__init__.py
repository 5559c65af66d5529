"""Text files, and the YAML or JSON in them: for configs, kubeconfigs and manifests alike."""
