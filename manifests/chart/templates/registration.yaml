{{- if not .Values.shadow.enabled -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "berth.registrationMetadata" . | nindent 2 }}
webhooks:
  - name: hints.berth.dev
    # A later webhook may add a sidecar, which changes what the pod needs.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    {{- include "berth.webhook" (dict "root" . "route" "/mutate" "path" "object.?metadata") | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "berth.registrationMetadata" . | nindent 2 }}
webhooks:
  - name: pods.berth.dev
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    {{- include "berth.webhook" (dict "root" . "route" "/validate" "path" "object.?metadata") | nindent 4 }}
  - name: workloads.berth.dev
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, replicasets, statefulsets]
        operations: [CREATE, UPDATE]
        scope: Namespaced
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE, UPDATE], scope: Namespaced}
    {{- include "berth.webhook" (dict "root" . "route" "/validate" "path" "object.?spec.?template.?metadata") | nindent 4 }}
  - name: cronjobs.berth.dev
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE], scope: Namespaced}
    {{- include "berth.webhook" (dict "root" . "route" "/validate" "path" "object.?spec.?jobTemplate.?spec.?template.?metadata") | nindent 4 }}
  - name: elasticworkloads.berth.dev
    rules:
      - apiGroups: [autoscaling.alibabacloud.com]
        apiVersions: [v1beta1]
        resources: [elasticworkloads]
        operations: [CREATE, UPDATE]
        scope: Namespaced
    {{- include "berth.webhook" (dict "root" . "route" "/validate") | nindent 4 }}
{{- end }}
