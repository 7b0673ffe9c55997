# The account that `berth fleet join` of version 0.1.0 created. It listed every kind that the member served.
apiVersion: v1
kind: ServiceAccount
metadata: {name: berth-fleet, namespace: berth-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: berth-fleet}
rules:
  - apiGroups: [""]
    resources: [configmaps, limitranges, namespaces, pods, resourcequotas, secrets, serviceaccounts]
    verbs: &all [get, list, watch, create, update, patch, delete, deletecollection]
  - {apiGroups: [apps], resources: [daemonsets, deployments], verbs: *all}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: *all}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings, clusterroles], verbs: *all}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [berth-fleet-later-kinds]
    verbs: [escalate]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: berth-fleet-later-kinds}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: berth-fleet}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-fleet}
subjects: [{kind: ServiceAccount, name: berth-fleet, namespace: berth-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: berth-fleet-later-kinds}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-fleet-later-kinds}
subjects: [{kind: ServiceAccount, name: berth-fleet, namespace: berth-system}]
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: berth-fleet-token
  namespace: berth-system
  annotations: {kubernetes.io/service-account.name: berth-fleet}
