{{/* The metadata of a hook's objects. Their labels keep its pod out of berth's Service and disruption budget. */}}
{{- define "berth.hookMetadata" -}}
name: {{ .root.Release.Name }}-{{ .name }}
{{- if not .clusterWide }}
namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
labels:
  app.kubernetes.io/name: berth-{{ .name }}
  app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
annotations:
  helm.sh/hook: {{ .event }}
  {{- if .isJob }}
  helm.sh/hook-weight: "1"
  helm.sh/hook-delete-policy: before-hook-creation
  helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
  {{- else }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
  {{- end }}
{{- end }}

{{/* A role with .rules, bound to the hook's service account. */}}
{{- define "berth.hookRole" -}}
{{- $kind := ternary "ClusterRole" "Role" (default false .clusterWide) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "berth.hookMetadata" . | nindent 2 }}
rules:
  {{- include .rules .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "berth.hookMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ .root.Release.Name }}-{{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .root.Release.Name }}-{{ .name }}, namespace: {{ .root.Release.Namespace | quote }}}
{{- end }}

{{/* A Job that runs berth with .args at Helm's .event, under an account of its own. */}}
{{- define "berth.hook" -}}
{{- $name := printf "%s-%s" .root.Release.Name .name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "berth.hookMetadata" . | nindent 2 }}
---
{{ include "berth.hookRole" (merge (dict "clusterWide" true "rules" (printf "berth.%sRules" .name)) .) }}
---
{{- if .readsSettings }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.hookMetadata" . | nindent 2 }}
data:
  {{- include "berth.settings" .root | nindent 2 }}
---
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "berth.hookMetadata" (merge (dict "isJob" true) .) | nindent 2 }}
spec:
  backoffLimit: 0
  # Its log is its answer, so it stays for a day.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: berth-{{ .name }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "berth.pod" .root | nindent 6 }}
      containers:
        - name: {{ .name }}
          {{- include "berth.image" .root | nindent 10 }}
          resources:
            {{- toYaml .root.Values.deployment.scalerResources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            {{- range .args }}
            - {{ . }}
            {{- end }}
            - --namespace={{ .root.Release.Namespace }}
            - --name={{ .root.Release.Name }}
      {{- if .readsSettings }}
            - --config=/etc/berth/values.yaml
          volumeMounts:
            - {name: settings, mountPath: /etc/berth, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: {{ $name }}}
      {{- end }}
{{- end }}
