# One pod of fast, plain TCP servers, run from the host's /usr.
apiVersion: apps/v1
kind: Deployment
metadata: {name: tcp}
spec:
  selector: {matchLabels: {app: tcp}}
  template:
    metadata: {labels: {app: tcp}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: servers
          image: localhost/host:1
          command:
            - sh
            - -c
            - |
              listen=reuseaddr,fork,backlog=1024
              socat -t 30 TCP-LISTEN:7000,$listen,nodelay EXEC:cat,nofork &
              socat -t 30 TCP-LISTEN:7001,$listen EXEC:sha256sum,nofork &
              socat -U TCP-LISTEN:7002,$listen OPEN:/dev/zero &
              socat TCP-LISTEN:7003,$listen EXEC:"sleep 60",nofork &
              exec iperf3 -s
          ports:
            - {name: echo, containerPort: 7000}
            - {name: digest, containerPort: 7001} # answers only after the client half-closes
            - {name: source, containerPort: 7002} # sends for ever
            - {name: stall, containerPort: 7003} # never reads
            - {name: iperf, containerPort: 5201}
          volumeMounts: [{name: usr, mountPath: /usr, readOnly: true}]
      volumes: [{name: usr, hostPath: {path: /usr}}]
---
apiVersion: v1
kind: Service
metadata: {name: tcp, labels: {role: backend}}
spec:
  selector: {app: tcp}
  ports:
    - {name: echo, port: 7000}
    - {name: digest, port: 7001}
    - {name: source, port: 7002}
    - {name: stall, port: 7003}
    - {name: iperf, port: 5201}
    - {name: closed, port: 7009} # nothing listens
