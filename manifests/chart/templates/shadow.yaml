{{- if .Values.shadow.enabled -}}
# berth fills this in. It is part of the chart so that berth needs no right to create one.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-shadow
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
{{- end }}
