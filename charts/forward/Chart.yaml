apiVersion: v2
name: forward
description: Reaches Kubernetes services through an apiserver, as a Deployment or as a sidecar
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [port-forward, proxy, sidecar, multi-cluster]
