apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: launches.berth.dev
spec:
  group: berth.dev
  names:
    kind: Launch
    plural: launches
    singular: launch
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.order.instanceTypes[0]
      name: Type
      type: string
    - jsonPath: .spec.order.zone
      name: Zone
      type: string
    - jsonPath: .spec.order.market
      name: Market
      type: string
    - jsonPath: .spec.order.count
      name: Nodes
      type: integer
    - jsonPath: .status.setbacks[0].cause
      name: Setback
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Auto-generated derived type for LaunchSpec via `CustomResource`
        properties:
          spec:
            description: |-
              The record of one CreateFleet call for one or more equivalent nodes, written before the call. It is deleted once its
              nodes are initialized or terminated and its launch failures have expired.
            properties:
              hourlyPrice:
                description: >-
                  The price in USD per hour of one node of the most expensive instance type in
                  the request.
                type: string
              order:
                description: >-
                  All parameters of the CreateFleet call, so that a retry sends an identical
                  request.
                properties:
                  count:
                    format: uint32
                    minimum: 0.0
                    type: integer
                  image:
                    type: string
                  instanceTypes:
                    description: The instance types that fit the nominated pods, in order of preference.
                    items:
                      type: string
                    type: array
                  market:
                    enum:
                    - on-demand
                    - spot
                    type: string
                  node:
                    description: How a node boots and registers.
                    properties:
                      arch:
                        enum:
                        - amd64
                        - arm64
                        type: string
                      gpu:
                        type: boolean
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                      taints:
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
                    required:
                    - arch
                    - gpu
                    - labels
                    - taints
                    type: object
                  subnet:
                    type: string
                  tags:
                    additionalProperties:
                      type: string
                    type: object
                  template:
                    description: The launch template, named by a hash of its content.
                    type: string
                  token:
                    description: The idempotency token.
                    type: string
                  zone:
                    type: string
                required:
                - count
                - image
                - instanceTypes
                - market
                - node
                - subnet
                - tags
                - template
                - token
                - zone
                type: object
              seats:
                default: []
                description: >-
                  For each node, the number of nominated pods of each cohort. A cohort is the
                  equivalent pods of one workload.
                items:
                  additionalProperties:
                    format: uint32
                    minimum: 0.0
                    type: integer
                  type: object
                type: array
            required:
            - hourlyPrice
            - order
            type: object
          status:
            description: Absent until the result of the call is known.
            nullable: true
            properties:
              answeredAt:
                description: MicroTime is version of Time with microsecond level precision.
                format: date-time
                type: string
              instances:
                default: []
                description: The launched instances, in the order of `spec.seats`.
                items:
                  properties:
                    id:
                      type: string
                    instanceType:
                      type: string
                    progress:
                      enum:
                      - Joined
                      - Booting
                      - Lost
                      type: string
                  required:
                  - id
                  - instanceType
                  - progress
                  type: object
                type: array
              setbacks:
                default: []
                items:
                  description: A launch failure. Provisioning avoids the affected offerings until it expires.
                  properties:
                    cause:
                      enum:
                      - Capacity
                      - Quota
                      - Subnet
                      - SpotUnavailable
                      - Throttled
                      - Configuration
                      - NodeFailed
                      type: string
                    instanceType:
                      description: Absent if the failure applies to every instance type in the request.
                      nullable: true
                      type: string
                    message:
                      type: string
                    until:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      type: string
                  required:
                  - cause
                  - message
                  - until
                  type: object
                type: array
            required:
            - answeredAt
            type: object
        required:
        - spec
        title: Launch
        type: object
    served: true
    storage: true
    subresources:
      status: {}
