{{- if not (or .Values.certManager.enabled .Values.shadow.enabled) -}}
# berth fills this in. It is part of the chart so that uninstalling removes the keys.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "berth.secret" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
{{- end }}
