{{- define "berth.cleanupRules" -}}
- apiGroups: [""]
  resources: [nodes, pods]
  verbs: [list, patch]
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
- apiGroups: [berth.dev]
  resources: [launches]
  verbs: [list, deletecollection]
- apiGroups: [berth.dev]
  resources: [ec2nodeclasses]
  verbs: [list, patch]
- apiGroups: [autoscaling.alibabacloud.com]
  resources: [elasticworkloads]
  verbs: [list, patch]
- apiGroups: [berth.dev]
  resources: [nodepools]
  verbs: [list, patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  verbs: [list]
{{- end }}

{{- define "berth.cleanupOwnRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ .Release.Name | quote }}]
  verbs: [get, update, delete]
- apiGroups: [""]
  resources: [configmaps, secrets]
  resourceNames: [{{ .Release.Name }}-offer, {{ .Release.Name }}-tls]
  verbs: [delete]
{{- end }}

{{- if not .Values.shadow.enabled }}
{{- /* After the deletion, when no scaler can put back what this takes off. */}}
{{- $hook := dict "root" . "name" "cleanup" "event" "post-delete" "args" (list "cleanup") }}
{{ include "berth.hook" $hook }}
---
{{ include "berth.hookRole" (merge (dict "rules" "berth.cleanupOwnRules") $hook) }}
{{- end }}
