apiVersion: v2
name: forward-relay
description: The far end of forward's relay, which reaches any address that the cluster sees
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
keywords: [port-forward, relay]
