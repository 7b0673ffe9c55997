{{- if and .Values.certManager.enabled (not .Values.shadow.enabled) }}
{{- $issuer := .Values.certManager.issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "name" .Release.Name "kind" "Issuer" }}
# A CA of its own, so that renewing the serving certificate changes no caBundle.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ .Release.Name }}-self-signed
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ .Release.Name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: berth CA
  secretName: {{ .Release.Name }}-ca
  duration: 87600h
  # With the same key, a renewed CA still verifies what the old one signed.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: {{ .Release.Name }}-self-signed, kind: Issuer}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  ca:
    secretName: {{ .Release.Name }}-ca
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "berth.secret" . }}
  dnsNames: [{{ printf "%s.%s.svc" .Release.Name .Release.Namespace | quote }}]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef:
    {{- toYaml $issuer | nindent 4 }}
{{- end }}
