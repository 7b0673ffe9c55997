# Five pools on one EC2NodeClass. Replace "sandbox" with the name of your cluster.
# A pod without a selector gets a spot node, and an on-demand one when the spot pool has reached its limit.
apiVersion: berth.dev/v1alpha1
kind: EC2NodeClass
metadata:
  name: default
spec:
  role: KarpenterNodeRole-sandbox
  amiSelectorTerms: [{alias: al2023@latest}]
  subnetSelectorTerms: [{tags: {karpenter.sh/discovery: sandbox}}]
  securityGroupSelectorTerms: [{tags: {karpenter.sh/discovery: sandbox}}]
---
apiVersion: berth.dev/v1alpha1
kind: NodePool
metadata:
  name: spot
spec:
  weight: 50
  limits: {cpu: 8, hourlyCost: "0.50"}
  template:
    spec:
      nodeClassRef: {name: default}
      requirements:
      - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
      - {key: kubernetes.io/arch, operator: In, values: [amd64]}
      - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
      - {key: karpenter.k8s.aws/instance-family, operator: Exists, minValues: 3}
---
apiVersion: berth.dev/v1alpha1
kind: NodePool
metadata:
  name: on-demand
spec:
  weight: 10
  template:
    spec:
      nodeClassRef: {name: default}
      requirements:
      - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
      - {key: kubernetes.io/arch, operator: In, values: [amd64]}
      - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
      - {key: karpenter.k8s.aws/instance-generation, operator: Gt, values: ["4"]}
---
apiVersion: berth.dev/v1alpha1
kind: NodePool
metadata:
  name: arm64
spec:
  template:
    spec:
      nodeClassRef: {name: default}
      requirements:
      - {key: kubernetes.io/arch, operator: In, values: [arm64]}
      - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m, r]}
---
apiVersion: berth.dev/v1alpha1
kind: NodePool
metadata:
  name: gpu
spec:
  limits: {nvidia.com/gpu: 1}
  disruption:
    consolidationPolicy: WhenEmpty
  template:
    spec:
      nodeClassRef: {name: default}
      taints: [{key: nvidia.com/gpu, effect: NoSchedule}]
      requirements:
      - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
      - {key: kubernetes.io/arch, operator: In, values: [amd64]}
      - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
---
apiVersion: berth.dev/v1alpha1
kind: NodePool
metadata:
  name: payments
spec:
  disruption:
    budgets:
    - nodes: "1"
    # No consolidation from 09:00 to 17:00 UTC on weekdays.
    - {nodes: "0", reasons: [Underutilized], schedule: "0 9 * * mon-fri", duration: 8h}
  template:
    metadata:
      labels: {team: payments}
    spec:
      nodeClassRef: {name: default}
      taints: [{key: team, value: payments, effect: NoSchedule}]
      requirements:
      - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
      - {key: kubernetes.io/arch, operator: In, values: [amd64]}
      - {key: karpenter.k8s.aws/instance-category, operator: In, values: [m]}
