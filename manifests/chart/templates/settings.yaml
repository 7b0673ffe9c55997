{{- $_ := required "aws.clusterName is required: the name of the EKS cluster" .Values.aws.clusterName -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
data:
  {{- include "berth.settings" . | nindent 2 }}
