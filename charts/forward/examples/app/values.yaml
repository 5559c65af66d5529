url: http://localhost:8080
jobAnnotations: {}

forward:
  enabled: true
  sidecar: {enabled: true}
  forwards:
    web:
      listen: 8080
      target: {name: web, namespace: default, port: 80}
