# Values that run the Job before each install and upgrade. What its sidecar needs must then be hooks too.
jobAnnotations:
  helm.sh/hook: pre-install,pre-upgrade
forward:
  commonAnnotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
