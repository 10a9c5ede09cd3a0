# Jobs may do nothing in Kubernetes. For workload identity, annotate this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rollyard-job
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rollyard-worker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rollyard-worker
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, watch]
  - apiGroups: [""]  # to tell why a pod does not start, or has died
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [apps]  # a Redis for each run with actors, which Kubernetes itself removes
    resources: [deployments]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rollyard-worker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rollyard-worker}
subjects:
  - {kind: ServiceAccount, name: rollyard-worker}
