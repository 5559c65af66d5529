forwards:
  - name: gateway
    listen: "0.0.0.0:8443"
    protocol: gateway
    tls: {secret: "{{ .Release.Name }}-tls", clientCaFile: clients.crt}
    options: {allowNamespaces: [home]}
  - name: shop
    listen: "0.0.0.0:8080"
    protocol: http
    routes:
      - {externalUrl: "https://shop.example", target: {name: web}}
      - {externalUrl: "https://*.shop.example/a b", target: {name: web}}
  - name: api
    listen: "0.0.0.0:8081"
    protocol: http
    routes: [{externalUrl: "https://shop.example/api", target: {name: api}}]
files: {clients.crt: a certificate}
strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
service: {type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.0/24]}
httpRoute:
  parentRefs: [{name: public, namespace: edge, sectionName: https}]
  annotations: {a: route}
extraInitContainers: [{name: login, image: login, command: [cp, /login, /tools]}]
test: {enabled: true}
