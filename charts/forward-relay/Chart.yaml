apiVersion: v2
name: forward-relay
description: The far end of forward's relay, which reaches any address that the cluster sees
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
keywords: [port-forward, relay]
