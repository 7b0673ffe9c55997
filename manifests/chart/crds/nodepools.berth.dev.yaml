apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodepools.berth.dev
spec:
  group: berth.dev
  names:
    kind: NodePool
    plural: nodepools
    shortNames:
    - bnp
    singular: nodepool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.template.spec.nodeClassRef.name
      name: NodeClass
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: integer
    - jsonPath: .status.hourlyCost
      name: Cost
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.weight
      name: Weight
      priority: 1
      type: integer
    - jsonPath: .status.resources.cpu
      name: CPU
      priority: 1
      type: string
    - jsonPath: .status.resources.memory
      name: Memory
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A set of nodes that berth may launch.
        properties:
          spec:
            description: >-
              A set of nodes that berth may launch, with their labels, taints, limits and
              rules for disruption.
            properties:
              disruption:
                properties:
                  budgets:
                    description: >-
                      How many nodes may be disrupted at once. The smallest active budget applies. If
                      unset, 10%.
                    items:
                      properties:
                        duration:
                          description: How long the budget stays active.
                          nullable: true
                          pattern: ^([0-9]+[smh])+$
                          type: string
                        nodes:
                          description: A count, or a percentage of the pool's nodes that is rounded up. If unset, 10%.
                          nullable: true
                          pattern: ^((100|[0-9]{1,2})%|[0-9]+)$
                          type: string
                        reasons:
                          description: The disruptions that it limits. If unset, all but `Unhealthy`.
                          items:
                            enum:
                            - Underutilized
                            - Empty
                            - Drifted
                            - Unhealthy
                            type: string
                          type: array
                        schedule:
                          description: When the budget becomes active, in cron syntax and UTC. If unset, it always is.
                          nullable: true
                          type: string
                      type: object
                      x-kubernetes-validations:
                      - message: schedule and duration must be set together
                        rule: has(self.schedule) == has(self.duration)
                    maxItems: 50
                    nullable: true
                    type: array
                  consolidateAfter:
                    description: |-
                      How long a node must be empty, or lose no pod, before it may be removed; or `Never`. If unset, the `scaleDown`
                      settings apply.
                    nullable: true
                    pattern: ^(([0-9]+[smh])+|Never)$
                    type: string
                  consolidationPolicy:
                    description: Which nodes consolidation may remove. If unset, `WhenEmptyOrUnderutilized`.
                    enum:
                    - WhenEmpty
                    - WhenEmptyOrUnderutilized
                    - Balanced
                    - null
                    nullable: true
                    type: string
                type: object
              limits:
                additionalProperties:
                  x-kubernetes-int-or-string: true
                description: |-
                  Limits on the total capacity of the pool's nodes: `cpu`, `memory` or any other resource, `nodes`, and
                  `hourlyCost` in dollars.
                type: object
              maxReplicasPerNode:
                description: "The most replicas of one workload that a plan puts on one node: a count, or a percentage of its replicas."
                nullable: true
                x-kubernetes-int-or-string: true
              replicas:
                description: >-
                  A fixed node count. Such a pool launches nothing for pods, and is never
                  consolidated.
                format: int64
                minimum: 0.0
                nullable: true
                type: integer
              template:
                properties:
                  metadata:
                    description: The labels and annotations of the pool's nodes.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                    type: object
                  spec:
                    default:
                      requirements: []
                    properties:
                      expireAfter:
                        description: The age at which a node is replaced, or `Never`. If unset, 720h.
                        nullable: true
                        pattern: ^(([0-9]+[smh])+|Never)$
                        type: string
                      nodeClassRef:
                        description: The EC2NodeClass of the nodes. If unset, the `aws` settings apply.
                        nullable: true
                        properties:
                          group:
                            nullable: true
                            type: string
                          kind:
                            nullable: true
                            type: string
                          name:
                            maxLength: 63
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                      requirements:
                        default: []
                        description: >-
                          Requirements on the nodes' labels. A key that no instance determines becomes a
                          label whose value pods select.
                        items:
                          properties:
                            key:
                              maxLength: 316
                              minLength: 1
                              type: string
                            minValues:
                              description: >-
                                The fewest distinct values of `key` among the instance types that fit a node's
                                pods.
                              format: int32
                              maximum: 50.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            operator:
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                              - Gt
                              - Lt
                              - Gte
                              - Lte
                              type: string
                            values:
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-validations:
                          - message: the operator In needs a value, and at least minValues of them
                            rule: "self.operator != 'In' || has(self.values) && size(self.values) >= (has(self.minValues) ? self.minValues : 1)"
                          - message: the operators Gt, Lt, Gte and Lte need exactly one value
                            rule: "!(self.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(self.values) && size(self.values) == 1"
                        maxItems: 100
                        type: array
                      startupTaints:
                        description: >-
                          Taints that the nodes register with and an add-on removes. Pods need not
                          tolerate them.
                        items:
                          properties:
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                            key:
                              type: string
                            value:
                              default: ""
                              type: string
                          required:
                          - effect
                          - key
                          type: object
                        type: array
                      taints:
                        description: >-
                          Taints that the nodes keep. The pool launches nodes only for pods that tolerate
                          them.
                        items:
                          properties:
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                            key:
                              type: string
                            value:
                              default: ""
                              type: string
                          required:
                          - effect
                          - key
                          type: object
                        type: array
                      terminationGracePeriod:
                        description: "The drain deadline: a node is terminated this long after its drain began, whatever protects its pods."
                        nullable: true
                        pattern: ^([0-9]+[smh])+$
                        type: string
                    type: object
                type: object
              weight:
                description: >-
                  A pod gets its node from the pools of the highest weight that can launch one.
                  If unset, 0.
                format: int32
                maximum: 100.0
                minimum: 1.0
                nullable: true
                type: integer
            required:
            - template
            type: object
            x-kubernetes-validations:
            - message: a pool with replicas has no weight
              rule: "!has(self.replicas) || !has(self.weight)"
            - message: a pool with replicas has no limit but nodes
              rule: "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)"
          status:
            nullable: true
            properties:
              conditions:
                default: []
                description: "`ValidationSucceeded`, `NodeClassReady` and `Ready`."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              hourlyCost:
                default: ""
                description: The price of the nodes in USD per hour.
                type: string
              nodes:
                default: 0
                description: The node count, including nodes that are launched and have not registered.
                format: int64
                type: integer
              resources:
                additionalProperties:
                  x-kubernetes-int-or-string: true
                default: {}
                description: The total capacity of the nodes.
                type: object
            type: object
        required:
        - spec
        title: NodePool
        type: object
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.nodes
      status: {}
