# Two pods of ../app, which misbehaves on demand. `cluster manifest app` adds its ConfigMap and Secret.
apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  replicas: 2
  selector: {matchLabels: {app: app}}
  template:
    metadata: {labels: {app: app}}
    spec:
      terminationGracePeriodSeconds: 15
      containers:
        - name: app
          image: localhost/host:1
          command: [/usr/bin/python3, -uB, /app]
          env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          ports:
            - {name: http, containerPort: 8000}
            - {name: podip, containerPort: 8001}
            - {name: brief, containerPort: 8002}
            - {name: https, containerPort: 8443}
            - {name: echo, containerPort: 7000}
            - {name: greet, containerPort: 7001}
            - {name: script, containerPort: 7002}
          readinessProbe: {httpGet: {port: http, path: /ready}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 1}
          lifecycle: {preStop: {sleep: {seconds: 1}}}
          volumeMounts:
            - {name: usr, mountPath: /usr, readOnly: true}
            - {name: code, mountPath: /app}
            - {name: tls, mountPath: /tls}
      volumes:
        - {name: usr, hostPath: {path: /usr}}
        - {name: code, configMap: {name: app}}
        - {name: tls, secret: {secretName: app}}
---
apiVersion: v1
kind: Service
metadata: {name: app, labels: {role: fixture}}
spec:
  selector: {app: app}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: podip, port: 81, targetPort: podip} # HTTP, bound to the pod IP alone
    - {name: brief, port: 82, targetPort: brief} # HTTP, closes a connection idle for 0.2 s
    - {name: https, port: 443, targetPort: https} # app.test, signed by the cluster's CA
    - {name: echo, port: 7000}
    - {name: greet, port: 7001} # says its pod's name, then echoes
    - {name: script, port: 7002} # obeys the first line: see streams.py
    - {name: closed, port: 7009} # nothing listens
