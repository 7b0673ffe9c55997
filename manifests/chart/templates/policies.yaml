{{- if not .Values.shadow.enabled -}}
{{- $closed := printf "%s-closed-nodes" .Release.Name -}}
{{- $dryRun := printf "%s-dry-run-only" .Release.Name -}}
# The scaler names each node here just before it terminates the instance.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $closed }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $closed }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings]}
  variables:
    - name: node
      expression: "request.kind.kind == 'Binding' ? dyn(object).target.name : dyn(object).spec.?nodeName.orValue('')"
  validations:
    - expression: "!has(params.data) || !(variables.node in params.data)"
      message: berth is removing the node, which is closed to new pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $closed }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  policyName: {{ $closed }}
  validationActions: [Deny]
  paramRef: {name: {{ $closed }}, namespace: {{ .Release.Namespace | quote }}, parameterNotFoundAction: Allow}
---
# RBAC cannot limit a right to dry runs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $dryRun }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding]}
  matchConditions:
    - name: is-berth
      expression: "request.userInfo.?username.orValue('') == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}'"
  validations:
    - expression: request.?dryRun.orValue(false)
      message: berth may create pods and bindings only as dry runs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $dryRun }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  policyName: {{ $dryRun }}
  validationActions: [Deny]
{{- end }}
