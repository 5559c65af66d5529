# Two nginx pods, run from the host's /usr, that answer with their own name.
apiVersion: v1
kind: ConfigMap
metadata: {name: web}
data:
  nginx.conf: |
    daemon off;
    pid /tmp/nginx.pid;
    error_log stderr;
    events { worker_connections 8192; }
    worker_rlimit_nofile 16384;
    http {
      access_log off;
      keepalive_requests 1000000;
      client_max_body_size 0;
      client_body_temp_path /tmp/body; proxy_temp_path /tmp/proxy; fastcgi_temp_path /tmp/fastcgi;
      uwsgi_temp_path /tmp/uwsgi; scgi_temp_path /tmp/scgi;
      server {
        listen 8080;
        listen [::]:8080;
        listen 8081 http2; # cleartext HTTP/2, as gRPC uses
        location / { return 200 "$hostname\n"; }
        location /files/ { alias /tmp/files/; }
        location /request { return 200 "$request\nhost: $http_host\nauthorization: $http_authorization\n"; }
        location /address { return 200 "$server_addr\n"; }
        location /page { default_type text/html; return 200 '<a href="/next">next</a>'; }
        location /moved { absolute_redirect off; return 302 /next; }
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 5
      containers:
        - name: nginx
          image: localhost/host:1
          command: [sh, -c, "mkdir -p /tmp/files && truncate -s 1G /tmp/files/1g && exec nginx -e stderr -c /config/nginx.conf"]
          ports: [{name: http, containerPort: 8080}]
          readinessProbe: {httpGet: {port: http}, periodSeconds: 1}
          volumeMounts: [{name: usr, mountPath: /usr, readOnly: true}, {name: config, mountPath: /config}]
      volumes: [{name: usr, hostPath: {path: /usr}}, {name: config, configMap: {name: web}}]
---
# Its label differs from its pods' on purpose: the two are often confused.
apiVersion: v1
kind: Service
metadata: {name: web, labels: {role: frontend}}
spec:
  selector: {app: web}
  ports: [{name: www, port: 80, targetPort: http}]
