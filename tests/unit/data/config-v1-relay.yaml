# The relay's keys, as first released. It must keep loading: add a new file, never edit this.
relay: relay
clusters:
  prod: {context: prod, relay: prod-relay}
forwards:
  - {name: managed, listen: 5432, target: {kind: host, name: db.example.internal, port: 5432}}
  - {name: v6, listen: 5433, target: {kind: host, name: "fd00::1", port: 5432, cluster: prod}}
  - {name: lasting, listen: 5434, target: {name: db, port: 5432, transport: relay}}
