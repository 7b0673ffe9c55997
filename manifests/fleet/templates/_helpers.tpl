{{/* These take the root and a component: hub or scheduler. */}}
{{- define "fleet.labels" -}}
app.kubernetes.io/name: berth-fleet
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fleet.metadata" -}}
name: {{ printf "%s-%s" (first .).Release.Name (last .) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "fleet.labels" . | nindent 2 }}
{{- end }}

{{/* Neither pod has anything to ask of the cluster that hosts it. */}}
{{- define "fleet.pod" -}}
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the container's resources. */}}
{{- define "fleet.container" -}}
resources: {{ toJson . }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "fleet.kubeconfig" -}}
apiVersion: v1
kind: Config
current-context: hub
clusters:
  - name: hub
    cluster: {server: {{ .server | quote }}, certificate-authority-data: {{ .ca.Cert | b64enc }}}
users:
  - name: hub
    user: {client-certificate-data: {{ .user.Cert | b64enc }}, client-key-data: {{ .user.Key | b64enc }}}
contexts:
  - name: hub
    context: {cluster: hub, user: hub}
{{- end }}
