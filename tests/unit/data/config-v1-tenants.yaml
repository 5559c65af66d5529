version: 1
clusterSecrets: {namespace: tenants, name: "{cluster}-kubeconfig", key: value}
forwards:
  - name: gateway
    listen: 8001
    protocol: gateway
    options: {allowClusters: ["*"], allowNamespaces: [monitoring]}
  - {name: db, listen: 5432, target: {name: postgres, namespace: data, cluster: north}}
