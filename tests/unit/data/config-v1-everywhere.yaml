version: 1
forwards:
  - name: prometheus
    listen: 9090
    target: {selector: app.kubernetes.io/name=prometheus, allNamespaces: true, port: 9090}
