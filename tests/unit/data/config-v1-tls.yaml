forwards:
  - name: gateway
    listen: "0.0.0.0:8443"
    protocol: gateway
    tls: {certFile: tls.crt, keyFile: tls.key, clientCaFile: clients.crt}
  - {name: db, listen: 5432, tls: {secret: db-tls}, target: {name: db}}
