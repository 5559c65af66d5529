forward:
  sidecar: {enabled: true}
  forwards:
    - name: web
      listen: 8080
      target: {name: web, namespace: default, port: 80}
