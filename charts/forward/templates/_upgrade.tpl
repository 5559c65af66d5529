{{/*
Helm changes or deletes objects at once, while old pods serve until new ones are ready, which may be never.
So the Deployment's ConfigMap and Roles are named after their content, and an upgrade renders once more those
that running pods may use. They stay part of the release: a later upgrade, or an uninstall, deletes them.

Two annotations of the Deployment list them, as KIND/NAMESPACE/NAME. `kube-forward/uses` has those of its
pod template, and `kube-forward/keeps` those of earlier ones.
*/}}

{{/* The name of the ConfigMap and the Roles. A sidecar's never changes, so that its config reloads. */}}
{{- define "forward.revisionName" -}}
{{- include "forward.fullname" . -}}
{{- if not .Values.sidecar.enabled }}-{{ include "forward.revision" . }}{{ end -}}
{{- end }}

{{/* A hash of the config, and of all else that the rights follow from. */}}
{{- define "forward.revision" -}}
{{- list (include "forward.files" .) .Values.rbac (include "forward.serviceAccountName" .) .Chart.Version | toJson | sha256sum | trunc 8 -}}
{{- end }}

{{/* Labels with which someone who deploys without Helm can find earlier revisions' objects, in any namespace. */}}
{{- define "forward.revisionLabels" -}}
{{- if not .Values.sidecar.enabled -}}
kube-forward/deployment: {{ include "forward.fullname" . | quote }}
kube-forward/namespace: {{ .Release.Namespace | quote }}
kube-forward/revision: {{ include "forward.revision" . | quote }}
{{- end -}}
{{- end }}

{{/* Argo CD renders with no cluster to look at, but it can put off deleting until the new pods are healthy. */}}
{{- define "forward.revisionAnnotations" -}}
{{- if not (or .Values.sidecar.enabled (hasKey (.Values.commonAnnotations | default dict) "argocd.argoproj.io/sync-options")) -}}
argocd.argoproj.io/sync-options: PruneLast=true
{{- end -}}
{{- end }}

{{/* A JSON list of what this revision's pods use. */}}
{{- define "forward.uses" -}}
{{- $home := .Release.Namespace -}}
{{- $name := include "forward.revisionName" . -}}
{{- $uses := list (printf "ConfigMap/%s/%s" $home $name) -}}
{{- if .Values.serviceAccount.create }}{{ $uses = append $uses (printf "ServiceAccount/%s/%s" $home (include "forward.serviceAccountName" .)) }}{{ end -}}
{{- range $namespace, $_ := ternary (include "forward.rulesByNamespace" . | fromJson) dict .Values.rbac.create -}}
  {{- $role := include "forward.role" (dict "name" $name "namespace" $namespace "home" $home) | fromJson -}}
  {{- range list "" "Binding" }}{{ $uses = append $uses (printf "%s%s/%s/%s" $role.kind . $role.namespace $role.name) }}{{ end -}}
{{- end -}}
{{- toJson $uses -}}
{{- end }}

{{/* A JSON list of what the pods that run now may use. It is empty with no cluster, as in `helm template`. */}}
{{- define "forward.inUse" -}}
{{- $inUse := list -}}
{{- with and .Release.IsUpgrade (lookup "apps/v1" "Deployment" .Release.Namespace (include "forward.fullname" .)) -}}
  {{- $annotations := .metadata.annotations | default dict -}}
  {{- $status := .status | default dict -}}
  {{- $inUse = get $annotations "kube-forward/uses" | splitList " " -}}
  {{- if or (ne (int $status.observedGeneration) (int .metadata.generation)) (ne (int $status.updatedReplicas) (int $status.replicas)) -}}
    {{- $inUse = get $annotations "kube-forward/keeps" | splitList " " | concat $inUse -}}
  {{- end -}}
{{- end -}}
{{- compact $inUse | uniq | toJson -}}
{{- end }}

{{/* Given {root, key}: that object as it is in the cluster, if it is there and belongs to this release. */}}
{{- define "forward.liveObject" -}}
{{- $key := splitList "/" .key -}}
{{- $version := ternary "rbac.authorization.k8s.io/v1" "v1" (contains "Role" (first $key)) -}}
{{- with lookup $version (first $key) (index $key 1) (last $key) -}}
  {{- $annotations := .metadata.annotations | default dict -}}
  {{- $owner := list (get $annotations "meta.helm.sh/release-namespace") (get $annotations "meta.helm.sh/release-name") -}}
  {{- if deepEqual $owner (list $.root.Release.Namespace $.root.Release.Name) -}}
    {{- $object := pick . "apiVersion" "kind" "data" "rules" "roleRef" "subjects" "automountServiceAccountToken" -}}
    {{- set $object "metadata" (pick .metadata "name" "namespace" "labels" "annotations") | toYaml -}}
  {{- end -}}
{{- end -}}
{{- end }}
