# Frozen: every later release must read this to the same values.
clusters: {prod: {context: prod}}
forwards:
  - {name: db, listen: 5432, hostnames: [postgres.data.svc, postgres]}
  - {name: redis-0, listen: "6379", hostnames: [Redis-0.redis.data.svc.cluster.local.], target: {cluster: prod}}
  - {name: api, listen: 443, hostnames: [api.example.com], target: {name: api, port: 8443}}
  - {name: old, listen: "localhost:80", hostnames: [old.example.com, web.shop.svc]}
