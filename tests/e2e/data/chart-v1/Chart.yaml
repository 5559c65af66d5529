# Frozen: what version 1 of the chart rendered for one required forward. Never edit it.
apiVersion: v2
name: forward
version: 0.1.0
