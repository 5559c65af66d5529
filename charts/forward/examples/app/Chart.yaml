apiVersion: v2
name: app
description: A Job that reaches a Service on localhost, through the forward sidecar
version: 0.1.0
dependencies:
  - {name: forward, version: "*", repository: "file://../..", condition: forward.enabled}
