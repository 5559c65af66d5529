# Frozen: every later release must read this to the same values.
clusterDomain: .Corp.Internal.
clusters: {same: {}, other: {clusterDomain: k8s}}
forwards:
  - {name: a, listen: 1, hostnames: [a.x.svc.corp.internal]}
  - {name: b, listen: 1, hostnames: [b.x.svc], target: {cluster: same}}
  - {name: c, listen: 1, hostnames: [c.x.svc.k8s, d.x.svc.cluster.local], target: {cluster: other}}
