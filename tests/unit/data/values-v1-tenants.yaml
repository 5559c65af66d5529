clusterSecrets: {namespace: tenants, name: "{cluster}-admin", key: config}
forwards:
  gateway:
    listen: "0.0.0.0:8001"
    protocol: gateway
    options: {allowClusters: ["*"], allowNamespaces: [monitoring], tokenFile: /etc/gateway/token}
extraVolumes: [{name: token, secret: {secretName: gateway-token}}]
extraVolumeMounts: [{name: token, mountPath: /etc/gateway}]
