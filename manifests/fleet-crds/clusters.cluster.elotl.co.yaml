apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusters.cluster.elotl.co
spec:
  group: cluster.elotl.co
  names:
    kind: Cluster
    plural: clusters
    singular: cluster
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.kubernetesversion
      name: Version
      type: string
    - jsonPath: .spec.region
      name: Region
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=='Idle')].status
      name: Idle
      type: string
    - jsonPath: .status.autoscaled
      name: Autoscaled
      type: boolean
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A member of the fleet. `berth fleet join` creates it.
        properties:
          spec:
            properties:
              kubernetescluster:
                description: >-
                  The UID of the member's `kube-system`, which detects a second join of the same
                  cluster.
                nullable: true
                type: string
              kubernetesversion:
                nullable: true
                type: string
              name:
                type: string
              novacreated:
                nullable: true
                type: boolean
              provider:
                nullable: true
                type: string
              region:
                nullable: true
                type: string
              zone:
                nullable: true
                type: string
            required:
            - name
            type: object
          status:
            nullable: true
            properties:
              autoscaled:
                default: false
                description: Whether berth runs on the member and can add nodes.
                type: boolean
              availableResources:
                additionalProperties:
                  additionalProperties:
                    description: |-
                      Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                      The serialization format is:

                      ``` <quantity>        ::= <signedNumber><suffix>

                      	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                      <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                      	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                      <decimalSI>       ::= m | "" | k | M | G | T | P | E

                      	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                      <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                      No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                      When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                      Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                      - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                      The sign will be omitted unless the number is negative.

                      Examples:

                      - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                      Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                      Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                      This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                    x-kubernetes-int-or-string: true
                  type: object
                default: {}
                description: The unrequested resources of each schedulable node.
                type: object
              capacityResources:
                additionalProperties:
                  additionalProperties:
                    description: |-
                      Quantity is a fixed-point representation of a number. It provides convenient marshaling/unmarshaling in JSON and YAML, in addition to String() and AsInt64() accessors.

                      The serialization format is:

                      ``` <quantity>        ::= <signedNumber><suffix>

                      	(Note that <suffix> may be empty, from the "" case in <decimalSI>.)

                      <digit>           ::= 0 | 1 | ... | 9 <digits>          ::= <digit> | <digit><digits> <number>          ::= <digits> | <digits>.<digits> | <digits>. | .<digits> <sign>            ::= "+" | "-" <signedNumber>    ::= <number> | <sign><number> <suffix>          ::= <binarySI> | <decimalExponent> | <decimalSI> <binarySI>        ::= Ki | Mi | Gi | Ti | Pi | Ei

                      	(International System of units; See: http://physics.nist.gov/cuu/Units/binary.html)

                      <decimalSI>       ::= m | "" | k | M | G | T | P | E

                      	(Note that 1024 = 1Ki but 1000 = 1k; I didn't choose the capitalization.)

                      <decimalExponent> ::= "e" <signedNumber> | "E" <signedNumber> ```

                      No matter which of the three exponent forms is used, no quantity may represent a number greater than 2^63-1 in magnitude, nor may it have more than 3 decimal places. Numbers larger or more precise will be capped or rounded up. (E.g.: 0.1m will rounded up to 1m.) This may be extended in the future if we require larger or smaller quantities.

                      When a Quantity is parsed from a string, it will remember the type of suffix it had, and will use the same type again when it is serialized.

                      Before serializing, Quantity will be put in "canonical form". This means that Exponent/suffix will be adjusted up or down (with a corresponding increase or decrease in Mantissa) such that:

                      - No precision is lost - No fractional digits will be emitted - The exponent (or suffix) is as large as possible.

                      The sign will be omitted unless the number is negative.

                      Examples:

                      - 1.5 will be serialized as "1500m" - 1.5Gi will be serialized as "1536Mi"

                      Note that the quantity will NEVER be internally represented by a floating point number. That is the whole point of this exercise.

                      Non-canonical values will still parse as long as they are well formed, but will be re-emitted in their canonical form. (So always use canonical form, or don't diff.)

                      This format is intended to make it difficult to use these numbers without writing some sort of special handling code in the hopes that that will cause implementors to also use a fixed point implementation.
                    x-kubernetes-int-or-string: true
                  type: object
                default: {}
                description: The allocatable resources of each schedulable node.
                type: object
              conditions:
                default: []
                description: "`Ready`, `Idle`, `Standby` and `TokenRotating`."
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
              lastUpdateTime:
                description: >-
                  Time is a wrapper around time.Time which supports correct marshaling to YAML
                  and JSON.  Wrappers are provided for many of the factory methods that the time
                  package offers.
                format: date-time
                nullable: true
                type: string
              nodeTaints:
                additionalProperties:
                  items:
                    description: >-
                      The node this Taint is attached to has the "effect" on any pod that does not
                      tolerate the Taint.
                    properties:
                      effect:
                        description: >-
                          Required. The effect of the taint on pods that do not tolerate the taint. Valid
                          effects are NoSchedule, PreferNoSchedule and NoExecute.
                        type: string
                      key:
                        description: Required. The taint key to be applied to a node.
                        type: string
                      timeAdded:
                        description: TimeAdded represents the time at which the taint was added.
                        format: date-time
                        type: string
                      value:
                        description: The taint value corresponding to the taint key.
                        type: string
                    required:
                    - effect
                    - key
                    type: object
                  type: array
                default: {}
                type: object
            type: object
        required:
        - spec
        title: Cluster
        type: object
    served: true
    storage: true
    subresources:
      status: {}
