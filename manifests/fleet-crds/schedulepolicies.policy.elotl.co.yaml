apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: schedulepolicies.policy.elotl.co
spec:
  group: policy.elotl.co
  names:
    kind: SchedulePolicy
    plural: schedulepolicies
    singular: schedulepolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.groupBy.labelKey
      name: Group by
      type: string
    - jsonPath: .status.conditions[0].status
      name: Valid
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Selects objects on the hub, groups them, and selects the clusters to which they
          are propagated.
        properties:
          spec:
            properties:
              OrderedClusterSelector:
                description: An alias of `orderedClusterSelector`.
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              clusterSelector:
                description: The clusters that may be used; absent means all.
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              failback:
                description: >-
                  Relocates groups without volumes to a cluster that `orderedClusterSelector`
                  prefers. Off if absent.
                nullable: true
                properties:
                  afterSeconds:
                    default: 300
                    description: How long the preferred cluster must have been reachable.
                    format: int64
                    minimum: 0.0
                    type: integer
                  maxConcurrentGroups:
                    default: 1
                    description: >-
                      No group starts to return while this many of the policy's groups are being
                      relocated.
                    format: int64
                    minimum: 1.0
                    type: integer
                type: object
              failover:
                description: >-
                  Starts groups without volumes elsewhere while their cluster is unreachable. Off
                  if absent.
                nullable: true
                properties:
                  afterSeconds:
                    default: 300
                    description: How long the cluster must have been unreachable.
                    format: int64
                    minimum: 0.0
                    type: integer
                type: object
              groupBy:
                description: Without it, each object is scheduled individually.
                nullable: true
                properties:
                  labelKey:
                    description: Each value of this label defines one group.
                    nullable: true
                    type: string
                type: object
              namespaceSelector:
                description: >-
                  The namespaces whose objects it selects; absent means all. Cluster-scoped
                  objects always match.
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              orderedClusterSelector:
                description: "Like `clusterSelector`, but the `In` values rank the clusters: the first with enough capacity is selected."
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              resourceSelectors:
                description: >-
                  Absent means all that `namespaceSelector` selects, or nothing if that is absent
                  too.
                nullable: true
                properties:
                  labelSelectors:
                    default: []
                    description: An object must match at least one.
                    items:
                      description: >-
                        A label selector is a label query over a set of resources. The result of
                        matchLabels and matchExpressions are ANDed. An empty label selector matches all
                        objects. A null label selector matches no objects.
                      properties:
                        matchExpressions:
                          description: >-
                            matchExpressions is a list of label selector requirements. The requirements are
                            ANDed.
                          items:
                            description: >-
                              A label selector requirement is a selector that contains values, a key, and an
                              operator that relates the key and values.
                            properties:
                              key:
                                description: key is the label key that the selector applies to.
                                type: string
                              operator:
                                description: >-
                                  operator represents a key's relationship to a set of values. Valid operators
                                  are In, NotIn, Exists and DoesNotExist.
                                type: string
                              values:
                                description: >-
                                  values is an array of string values. If the operator is In or NotIn, the values
                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                  array must be empty. This array is replaced during a strategic merge patch.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                          type: array
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: >-
                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                            "key", the operator is "In", and the values array contains only "value". The
                            requirements are ANDed.
                          type: object
                      type: object
                    type: array
                type: object
              spreadConstraints:
                nullable: true
                properties:
                  overrides:
                    items:
                      properties:
                        resources:
                          default: []
                          items:
                            properties:
                              apiVersion:
                                type: string
                              kind:
                                type: string
                              name:
                                type: string
                              namespace:
                                description: Absent means any.
                                nullable: true
                                type: string
                              override:
                                default: []
                                items:
                                  properties:
                                    fieldPath:
                                      description: Such as `spec.ports[0].port` or `metadata.labels['example.com/tier']`.
                                      type: string
                                    value:
                                      properties:
                                        staticValue:
                                          x-kubernetes-preserve-unknown-fields: true
                                      required:
                                      - staticValue
                                      type: object
                                  required:
                                  - fieldPath
                                  - value
                                  type: object
                                type: array
                            required:
                            - apiVersion
                            - kind
                            - name
                            type: object
                          type: array
                        topologyValue:
                          type: string
                      required:
                      - topologyValue
                      type: object
                    type: array
                  percentageSplit:
                    description: >-
                      A list of `{topologyValue, percentage}`, or a map, that totals 100. Absent
                      means even.
                    x-kubernetes-preserve-unknown-fields: true
                  spreadMode:
                    default: Divide
                    description: "`Divide` splits replicas and copies other objects; `Duplicate` copies all."
                    enum:
                    - Divide
                    - Duplicate
                    type: string
                  topologyKey:
                    description: >-
                      The Cluster label whose values are the topology domains. By default, each
                      cluster is a domain.
                    nullable: true
                    type: string
                type: object
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
                description: "`Valid`, whose message names the invalid field."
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
            type: object
        required:
        - spec
        title: SchedulePolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
