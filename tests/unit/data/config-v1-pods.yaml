version: 1
forwards:
  - name: vault
    listen: 8200
    target: {name: vault, port: 8200, balance: one, includeUnready: true}
