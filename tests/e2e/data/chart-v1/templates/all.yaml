---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "x-forward"
  namespace: "{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/instance: x
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: forward
    app.kubernetes.io/version: 0.1.0
    helm.sh/chart: forward-0.1.0
# The forward container mounts a token of its own, if it needs one.
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "x-forward"
  namespace: "{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/instance: x
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: forward
    app.kubernetes.io/version: 0.1.0
    helm.sh/chart: forward-0.1.0
data:
  forward.yaml: |
    admin:
      listen: 0.0.0.0:9091
    forwards:
    - listen: 0.0.0.0:8080
      name: web
      required: true
      target:
        name: web
        namespace: default
        port: 80
    shutdown:
      delay: 0s
      drain: 25s
    version: 1
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: x
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: forward
    app.kubernetes.io/version: 0.1.0
    helm.sh/chart: forward-0.1.0
  name: x-forward.{{ .Release.Namespace }}
  namespace: default
rules:
  - apiGroups:
    - ""
    resources:
    - pods/portforward
    verbs:
    - create
  - apiGroups:
    - ""
    resourceNames:
    - web
    resources:
    - services
    verbs:
    - list
    - watch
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
  labels:
    app.kubernetes.io/instance: x
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: forward
    app.kubernetes.io/version: 0.1.0
    helm.sh/chart: forward-0.1.0
  name: x-forward.{{ .Release.Namespace }}
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "x-forward.{{ .Release.Namespace }}"}
subjects:
  - {kind: ServiceAccount, name: "x-forward", namespace: "{{ .Release.Namespace }}"}
---
apiVersion: v1
kind: Service
metadata:
  name: "x-forward"
  namespace: "{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/instance: x
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: forward
    app.kubernetes.io/version: 0.1.0
    helm.sh/chart: forward-0.1.0
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: "forward"
    app.kubernetes.io/instance: "x"
  ports:
    - {name: "web", port: 8080, targetPort: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "x-forward"
  namespace: "{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/instance: x
    app.kubernetes.io/managed-by: Helm
    app.kubernetes.io/name: forward
    app.kubernetes.io/version: 0.1.0
    helm.sh/chart: forward-0.1.0
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      app.kubernetes.io/name: "forward"
      app.kubernetes.io/instance: "x"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: x
        app.kubernetes.io/managed-by: Helm
        app.kubernetes.io/name: forward
        app.kubernetes.io/version: 0.1.0
        helm.sh/chart: forward-0.1.0
      annotations:
        checksum/config: a332b1628207b9dedfcf4085131262f45bd3683811bc015a286c37af45c3b58a
    spec:
      serviceAccountName: "x-forward"
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      containers:
        - name: forward
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          imagePullPolicy: Never
          args: ["run","-f","/etc/forward/forward.yaml"]
          ports:
            - {name: forward-admin, containerPort: 9091}
          startupProbe:
            {httpGet: {path: /startup, port: 9091}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 60}
          livenessProbe:
            {httpGet: {path: /livez, port: 9091}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 3}
          readinessProbe:
            {httpGet: {path: /readyz, port: 9091}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 3}
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            runAsGroup: 65532
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: forward-config, mountPath: /etc/forward, readOnly: true}
            - {name: forward-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        - name: forward-config
          configMap: {name: "x-forward"}
        - name: forward-token
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
