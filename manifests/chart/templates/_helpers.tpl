{{- define "berth.selector" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "berth.labels" -}}
{{ include "berth.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "berth.clusterMetadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "berth.labels" . | nindent 2 }}
{{- end }}

{{- define "berth.metadata" -}}
{{ include "berth.clusterMetadata" . }}
namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- define "berth.secret" -}}
{{ .Release.Name }}{{ if .Values.certManager.enabled }}-issued{{ end }}-tls
{{- end }}

{{- define "berth.settings" -}}
values.yaml: |
  {{- omit .Values "global" | toYaml | nindent 2 }}
{{- end }}

{{/* Where and as whom every pod of the chart runs. */}}
{{- define "berth.pod" -}}
priorityClassName: {{ .Values.deployment.priorityClassName | quote }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.deployment.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.deployment.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
affinity:
  # berth must not need a node that only berth can replace.
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: berth.dev/mode, operator: DoesNotExist}
            - {key: kubernetes.io/os, operator: In, values: [linux]}
{{- end }}

{{/* What every container has in common. */}}
{{- define "berth.image" -}}
{{- $values := .Values -}}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .Chart.AppVersion) | quote }}
env:
  # Huge pages would more than double the webhook's heap.
  - {name: MIMALLOC_ALLOW_THP, value: "0"}
  {{- range $name, $value := $values.deployment.env }}
  - name: {{ $name | quote }}
    value: {{ $value | quote }}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* What the two servers have in common. Takes the root, the subcommand and its metrics port. */}}
{{- define "berth.container" -}}
name: {{ .command }}
{{ include "berth.image" .root }}
resources:
  {{- get .root.Values.deployment (print .command "Resources") | toYaml | nindent 2 }}
volumeMounts:
  - {name: settings, mountPath: /etc/berth, readOnly: true}
  - {name: socket, mountPath: /run/berth}
startupProbe:
  httpGet: {path: /healthz, port: {{ .port }}}
  periodSeconds: 2
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /healthz, port: {{ .port }}}
  timeoutSeconds: 5
args:
  - {{ .command }}
  - --config=/etc/berth/values.yaml
  - --socket=/run/berth/scaler.sock
  - --namespace={{ .root.Release.Namespace }}
  - --name={{ .root.Release.Name }}
  - --metrics-listen=[::]:{{ .port }}
{{- end }}

{{/* A CEL expression: whether the metadata at .path has a label or an annotation that opts a pod in. */}}
{{- define "berth.optedIn" -}}
{{- $tests := list -}}
{{- range $field, $pairs := dict "labels" .root.Values.labels "annotations" .root.Values.podAnnotations -}}
  {{- range splitList "," ($pairs | default "" | toString) -}}
    {{- if trim . -}}
      {{- if not (contains "=" .) -}}
        {{- fail (printf "labels, podAnnotations: %q is not of the form key=value" .) -}}
      {{- end -}}
      {{- $pair := splitn "=" 2 . -}}
      {{- $test := printf "%s.?%s[?%s] == optional.of(%s)" $.path $field (trim $pair._0 | toJson) (trim $pair._1 | toJson) -}}
      {{- $tests = append $tests $test -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- join " || " $tests | default "false" -}}
{{- end }}

{{- define "berth.registrationMetadata" -}}
{{ include "berth.clusterMetadata" . }}
{{- if .Values.certManager.enabled }}
annotations:
  cert-manager.io/inject-ca-from: {{ printf "%s/%s" .Release.Namespace .Release.Name | quote }}
{{- end }}
{{- end }}

{{/* What every webhook has in common. berth, or else cert-manager, fills in caBundle. */}}
{{- define "berth.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: {{ eq .route "/mutate" | ternary "NoneOnDryRun" "None" }}
failurePolicy: Ignore
timeoutSeconds: 5
clientConfig:
  service:
    name: {{ .root.Release.Name | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
    port: {{ .root.Values.service.port }}
    path: {{ .route }}
namespaceSelector:
  matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: {{ concat (list "kube-system" .root.Release.Namespace) (.root.Values.namespacesExclude | default list) | uniq | toJson }}
    {{- with .root.Values.namespaces }}
    - key: kubernetes.io/metadata.name
      operator: In
      values: {{ toJson . }}
    {{- end }}
{{- /* Beside Karpenter, a pod without the label may need a node selector. */}}
{{- if and .path (not (and .root.Values.allPods (eq .route "/mutate"))) }}
matchConditions:
  - name: opted-in
    expression: {{ include "berth.optedIn" . | quote }}
{{- end }}
{{- end }}
