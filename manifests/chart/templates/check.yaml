{{- define "berth.checkRules" -}}
- apiGroups: [""]
  resources: [namespaces, pods, replicationcontrollers]
  verbs: [list]
- apiGroups: [apps]
  resources: [daemonsets, deployments, replicasets, statefulsets]
  verbs: [list]
- apiGroups: [batch]
  resources: [cronjobs, jobs]
  verbs: [list]
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  verbs: [list]
{{- end }}

{{/* The values that decide which pods berth takes, and which it denies. */}}
{{- define "berth.scope" -}}
{{ pick . "shadow" "labels" "podAnnotations" "namespaces" "namespacesExclude" "placeNodeSelector" "allowZoneSpreadWithAffinity" | toYaml }}
{{- end }}

{{- if and .Values.cutover.check (not .Values.shadow.enabled) }}
{{- /* An upgrade is checked only if it changes those, or follows a failed check: an urgent one must not be held up. */}}
{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace .Release.Name | dig "data" "values.yaml" "" | fromYaml }}
{{- $event := eq (include "berth.scope" $installed) (include "berth.scope" .Values) | ternary "pre-install" "pre-install,pre-upgrade" }}
{{ include "berth.hook" (dict "root" . "name" "check" "event" $event "args" (list "doctor" "--only=cluster") "readsSettings" true) }}
{{- end }}
