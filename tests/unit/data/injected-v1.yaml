# Frozen: what version 1 wrote with -n shop. Add a new file; never edit this one.
apiVersion: v1
kind: ResourceQuota
metadata: {name: q}
spec: {hard: {limits.cpu: "4", limits.memory: 4Gi}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: capped-deployment-forward
  labels:
    app.kubernetes.io/managed-by: forward-inject
data:
  forward.yaml: |
    admin: {listen: "0.0.0.0:9091"}
    forwards:
      - {name: db, listen: 5432, target: {name: db, namespace: data}}
      - {name: web, listen: 8080, target: {name: web}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capped-deployment-forward
  labels:
    app.kubernetes.io/managed-by: forward-inject
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capped-deployment-forward
  labels:
    app.kubernetes.io/managed-by: forward-inject
rules:
- apiGroups:
  - ""
  resources:
  - pods/portforward
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - services
  verbs:
  - list
  - watch
  resourceNames:
  - web
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capped-deployment-forward
  labels:
    app.kubernetes.io/managed-by: forward-inject
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: capped-deployment-forward
subjects:
- kind: ServiceAccount
  name: capped-deployment-forward
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capped-deployment-forward.shop
  namespace: data
  labels:
    app.kubernetes.io/managed-by: forward-inject
rules:
- apiGroups:
  - ""
  resources:
  - pods/portforward
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - services
  verbs:
  - list
  - watch
  resourceNames:
  - db
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capped-deployment-forward.shop
  namespace: data
  labels:
    app.kubernetes.io/managed-by: forward-inject
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: capped-deployment-forward.shop
subjects:
- kind: ServiceAccount
  name: capped-deployment-forward
  namespace: shop
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: capped
spec:
  selector: {matchLabels: {app: capped}}
  template:
    metadata:
      labels:
        app: capped
    spec:
      containers:
      - name: c
        image: localhost/host:1
        command: [sleep, "600"]
        resources: {limits: {cpu: 100m, memory: 64Mi}}
      serviceAccountName: capped-deployment-forward
      initContainers:
      - name: forward
        image: "forward:1"
        restartPolicy: Always
        args:
        - run
        - "-f"
        - /etc/forward/forward.yaml
        ports:
        - name: forward-admin
          containerPort: 9091
        startupProbe:
          httpGet:
            path: /startup
            port: 9091
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 60
        livenessProbe:
          httpGet:
            path: /livez
            port: 9091
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 3
        readinessProbe:
          httpGet:
            path: /readyz
            port: 9091
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 3
        resources:
          requests:
            cpu: "50m"
            memory: "64Mi"
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          runAsGroup: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: forward-config
          mountPath: /etc/forward
          readOnly: true
        - name: forward-token
          mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          readOnly: true
      volumes:
      - name: forward-config
        configMap:
          name: capped-deployment-forward
      - name: forward-token
        projected:
          sources:
          - serviceAccountToken:
              path: token
              expirationSeconds: 3600
          - configMap:
              name: kube-root-ca.crt
              items:
              - key: ca.crt
                path: ca.crt
          - downwardAPI:
              items:
              - path: namespace
                fieldRef:
                  fieldPath: metadata.namespace
