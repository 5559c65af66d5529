# PostgreSQL and HTTPS with certificates for their cluster DNS names, and a Redis cluster that announces its own.
apiVersion: v1
kind: Pod
metadata: {name: secure, labels: {app: secure, role: server}}
spec:
  securityContext: {runAsUser: 65534}
  terminationGracePeriodSeconds: 1
  containers:
    - name: servers
      image: localhost/host:1
      command:
        - sh
        - -ec
        - |
          PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH
          openssl s_server -quiet -www -accept 8443 -cert /tls/tls.crt -key /tls/tls.key &
          initdb --auth=trust --username=postgres --no-sync /tmp/data
          install -m 600 /tls/tls.crt /tmp/data/server.crt
          install -m 600 /tls/tls.key /tmp/data/server.key
          exec postgres -D /tmp/data -k /tmp -c ssl=on -c fsync=off
      readinessProbe:
        exec: {command: [sh, -c, "/usr/lib/postgresql/*/bin/pg_isready -h 127.0.0.1 -U postgres"]}
        periodSeconds: 1
        timeoutSeconds: 10
      volumeMounts: [{name: usr, mountPath: /usr, readOnly: true}, {name: tls, mountPath: /tls}]
  volumes: [{name: usr, hostPath: {path: /usr}}, {name: tls, secret: {secretName: tls}}]
---
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec: {selector: {app: secure}, ports: [{port: 5432}]}
---
apiVersion: v1
kind: Service
metadata: {name: api}
spec: {selector: {app: secure}, ports: [{port: 443, targetPort: 8443}]}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec: {clusterIP: None, selector: {app: redis}, ports: [{port: 6379}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  serviceName: redis
  replicas: 3
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis, role: server}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: redis
          image: localhost/host:1
          command:
            - redis-server
            - --dir /tmp
            - --protected-mode no
            - --cluster-enabled yes
            - --cluster-preferred-endpoint-type hostname
            - --cluster-announce-hostname $(POD).redis.$(NAMESPACE).svc.cluster.local
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 1}
          volumeMounts: [{name: usr, mountPath: /usr, readOnly: true}]
      volumes: [{name: usr, hostPath: {path: /usr}}]
