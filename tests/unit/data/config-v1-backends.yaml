forwards:
  - name: rest
    listen: 8080
    protocol: http
    target: {name: api-rest, scheme: https, tls: {secret: api-rest-client}, tokenFile: token}
    routes:
      - path: /lab
        target: {url: "https://lab.example.com", tls: {certFile: tls.crt, keyFile: tls.key, verify: false}}
