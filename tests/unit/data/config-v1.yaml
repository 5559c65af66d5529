# Frozen: every later release must read this file to the same values. Add a new file; never edit this one.
version: 1
x-shop: &shop {name: shop, port: 80}
admin: {listen: "0.0.0.0:9091"}
shutdown: {delay: 2s, drain: 1m30s}
clusters:
  prod: {kubeconfig: /etc/prod/value, context: admin}
  staging: {kubeconfig: staging.yaml, trusted: true}
  laptop: {context: kind}
forwards:
  - name: db
    listen: 5432
    target: {kind: service, selector: app=postgres, namespace: data, port: postgres, cluster: prod}
    required: true
    maxConnections: 64
    timeouts: {connect: 5s, idle: 1h, halfClose: 500ms}
  - name: cache
    listen: unix:run/cache.sock
    target:
      kind: sts
      selector: {app: redis, tier: "1"}
      transport: portforward
  - name: web
    listen: "0.0.0.0:8080"
    protocol: http
    target: {name: web, port: 80, transport: auto}
    routes:
      - {path: /api, stripPrefix: true, target: {name: api, port: 443, scheme: https, tls: {caFile: ca.crt, serverName: api.x}}}
      - {host: docs.internal, target: {url: "http://docs.example.com"}}
      - {externalUrl: "https://shop.example.com", target: *shop}
    options: {accessLog: true, forwardedHeaders: false}
  - name: any
    listen: 8001
    protocol: gateway
    options: {allowNamespaces: [default], allowClusters: [prod], allowNodes: false, tokenFile: null}
ingress:
  name: web
  namespace: edge
  service: web-forward
  className: traefik
  secretName: shop-tls
  annotations: {example.com/team: shop}
