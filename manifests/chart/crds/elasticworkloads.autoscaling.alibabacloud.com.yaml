apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticworkloads.autoscaling.alibabacloud.com
spec:
  group: autoscaling.alibabacloud.com
  names:
    kind: ElasticWorkload
    plural: elasticworkloads
    shortNames:
    - ew
    singular: elasticworkload
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.sourceTarget.name
      name: Source
      type: string
    - jsonPath: .spec.replicas
      name: Desired
      type: integer
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .status.split
      name: Split
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: >-
          Splits a replica count between a source Deployment and clones of it, which fill
          in order.
        properties:
          spec:
            description: >-
              Splits a replica count between a source Deployment and clones of it, which fill
              in order.
            properties:
              elasticUnit:
                description: >-
                  The clones of the source Deployment, in the order in which they receive
                  replicas.
                items:
                  properties:
                    affinity:
                      description: Replaces the pods' affinity.
                      nullable: true
                      properties:
                        nodeAffinity:
                          description: Describes node affinity scheduling rules for the pod.
                          properties:
                            preferredDuringSchedulingIgnoredDuringExecution:
                              description: >-
                                The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                                expressions specified by this field, but it may choose a node that violates one or
                                more of the expressions. The node that is most preferred is the one with the
                                greatest sum of weights, i.e. for each node that meets all of the scheduling
                                requirements (resource request, requiredDuringScheduling affinity expressions, etc.),
                                compute a sum by iterating through the elements of this field and adding "weight"
                                to the sum if the node matches the corresponding matchExpressions; the node(s)
                                with the highest sum are the most preferred.
                              items:
                                description: >-
                                  An empty preferred scheduling term matches all objects with implicit weight 0
                                  (i.e. it's a no-op). A null preferred scheduling term matches no objects (i.e. is
                                  also a no-op).
                                properties:
                                  preference:
                                    description: A node selector term, associated with the corresponding weight.
                                    properties:
                                      matchExpressions:
                                        description: A list of node selector requirements by node's labels.
                                        items:
                                          description: >-
                                            A node selector requirement is a selector that contains values, a key, and an
                                            operator that relates the key and values.
                                          properties:
                                            key:
                                              description: The label key that the selector applies to.
                                              type: string
                                            operator:
                                              description: >-
                                                Represents a key's relationship to a set of values. Valid operators are In,
                                                NotIn, Exists, DoesNotExist. Gt, and Lt.
                                              type: string
                                            values:
                                              description: >-
                                                An array of string values. If the operator is In or NotIn, the values array
                                                must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                be empty. If the operator is Gt or Lt, the values array must have a single
                                                element, which will be interpreted as an integer. This array is replaced during a
                                                strategic merge patch.
                                              items:
                                                type: string
                                              type: array
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                      matchFields:
                                        description: A list of node selector requirements by node's fields.
                                        items:
                                          description: >-
                                            A node selector requirement is a selector that contains values, a key, and an
                                            operator that relates the key and values.
                                          properties:
                                            key:
                                              description: The label key that the selector applies to.
                                              type: string
                                            operator:
                                              description: >-
                                                Represents a key's relationship to a set of values. Valid operators are In,
                                                NotIn, Exists, DoesNotExist. Gt, and Lt.
                                              type: string
                                            values:
                                              description: >-
                                                An array of string values. If the operator is In or NotIn, the values array
                                                must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                be empty. If the operator is Gt or Lt, the values array must have a single
                                                element, which will be interpreted as an integer. This array is replaced during a
                                                strategic merge patch.
                                              items:
                                                type: string
                                              type: array
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                    type: object
                                  weight:
                                    description: >-
                                      Weight associated with matching the corresponding nodeSelectorTerm, in the
                                      range 1-100.
                                    format: int32
                                    maximum: 2147483647.0
                                    minimum: -2147483648.0
                                    type: integer
                                required:
                                - preference
                                - weight
                                type: object
                              type: array
                            requiredDuringSchedulingIgnoredDuringExecution:
                              description: >-
                                If the affinity requirements specified by this field are not met at scheduling
                                time, the pod will not be scheduled onto the node. If the affinity requirements
                                specified by this field cease to be met at some point during pod execution (e.g.
                                due to an update), the system may or may not try to eventually evict the pod from
                                its node.
                              properties:
                                nodeSelectorTerms:
                                  description: Required. A list of node selector terms. The terms are ORed.
                                  items:
                                    description: >-
                                      A null or empty node selector term matches no objects. The requirements of them
                                      are ANDed. The TopologySelectorTerm type implements a subset of the
                                      NodeSelectorTerm.
                                    properties:
                                      matchExpressions:
                                        description: A list of node selector requirements by node's labels.
                                        items:
                                          description: >-
                                            A node selector requirement is a selector that contains values, a key, and an
                                            operator that relates the key and values.
                                          properties:
                                            key:
                                              description: The label key that the selector applies to.
                                              type: string
                                            operator:
                                              description: >-
                                                Represents a key's relationship to a set of values. Valid operators are In,
                                                NotIn, Exists, DoesNotExist. Gt, and Lt.
                                              type: string
                                            values:
                                              description: >-
                                                An array of string values. If the operator is In or NotIn, the values array
                                                must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                be empty. If the operator is Gt or Lt, the values array must have a single
                                                element, which will be interpreted as an integer. This array is replaced during a
                                                strategic merge patch.
                                              items:
                                                type: string
                                              type: array
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                      matchFields:
                                        description: A list of node selector requirements by node's fields.
                                        items:
                                          description: >-
                                            A node selector requirement is a selector that contains values, a key, and an
                                            operator that relates the key and values.
                                          properties:
                                            key:
                                              description: The label key that the selector applies to.
                                              type: string
                                            operator:
                                              description: >-
                                                Represents a key's relationship to a set of values. Valid operators are In,
                                                NotIn, Exists, DoesNotExist. Gt, and Lt.
                                              type: string
                                            values:
                                              description: >-
                                                An array of string values. If the operator is In or NotIn, the values array
                                                must be non-empty. If the operator is Exists or DoesNotExist, the values array must
                                                be empty. If the operator is Gt or Lt, the values array must have a single
                                                element, which will be interpreted as an integer. This array is replaced during a
                                                strategic merge patch.
                                              items:
                                                type: string
                                              type: array
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                    type: object
                                  type: array
                              required:
                              - nodeSelectorTerms
                              type: object
                          type: object
                        podAffinity:
                          description: >-
                            Describes pod affinity scheduling rules (e.g. co-locate this pod in the same
                            node, zone, etc. as some other pod(s)).
                          properties:
                            preferredDuringSchedulingIgnoredDuringExecution:
                              description: >-
                                The scheduler will prefer to schedule pods to nodes that satisfy the affinity
                                expressions specified by this field, but it may choose a node that violates one or
                                more of the expressions. The node that is most preferred is the one with the
                                greatest sum of weights, i.e. for each node that meets all of the scheduling
                                requirements (resource request, requiredDuringScheduling affinity expressions, etc.),
                                compute a sum by iterating through the elements of this field and adding "weight"
                                to the sum if the node has pods which matches the corresponding podAffinityTerm;
                                the node(s) with the highest sum are the most preferred.
                              items:
                                description: >-
                                  The weights of all of the matched WeightedPodAffinityTerm fields are added
                                  per-node to find the most preferred node(s)
                                properties:
                                  podAffinityTerm:
                                    description: Required. A pod affinity term, associated with the corresponding weight.
                                    properties:
                                      labelSelector:
                                        description: >-
                                          A label query over a set of resources, in this case pods. If it's null, this
                                          PodAffinityTerm matches with no Pods.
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
                                      matchLabelKeys:
                                        description: >-
                                          MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                          into consideration. The keys are used to lookup values from the incoming pod
                                          labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                          select the group of existing pods which pods will be taken into consideration for
                                          the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                          labels will be ignored. The default value is empty. The same key is forbidden to
                                          exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                          set when labelSelector isn't set.
                                        items:
                                          type: string
                                        type: array
                                      mismatchLabelKeys:
                                        description: >-
                                          MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                          into consideration. The keys are used to lookup values from the incoming pod
                                          labels, those key-value labels are merged with `labelSelector` as `key notin
                                          (value)` to select the group of existing pods which pods will be taken into
                                          consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                          incoming pod labels will be ignored. The default value is empty. The same key is
                                          forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                          cannot be set when labelSelector isn't set.
                                        items:
                                          type: string
                                        type: array
                                      namespaceSelector:
                                        description: >-
                                          A label query over the set of namespaces that the term applies to. The term is
                                          applied to the union of the namespaces selected by this field and the ones listed
                                          in the namespaces field. null selector and null or empty namespaces list means
                                          "this pod's namespace". An empty selector ({}) matches all namespaces.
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
                                      namespaces:
                                        description: >-
                                          namespaces specifies a static list of namespace names that the term applies to.
                                          The term is applied to the union of the namespaces listed in this field and the
                                          ones selected by namespaceSelector. null or empty namespaces list and null
                                          namespaceSelector means "this pod's namespace".
                                        items:
                                          type: string
                                        type: array
                                      topologyKey:
                                        description: >-
                                          This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                          the pods matching the labelSelector in the specified namespaces, where
                                          co-located is defined as running on a node whose value of the label with key topologyKey
                                          matches that of any node on which any of the selected pods is running. Empty
                                          topologyKey is not allowed.
                                        type: string
                                    required:
                                    - topologyKey
                                    type: object
                                  weight:
                                    description: >-
                                      weight associated with matching the corresponding podAffinityTerm, in the range
                                      1-100.
                                    format: int32
                                    maximum: 2147483647.0
                                    minimum: -2147483648.0
                                    type: integer
                                required:
                                - podAffinityTerm
                                - weight
                                type: object
                              type: array
                            requiredDuringSchedulingIgnoredDuringExecution:
                              description: >-
                                If the affinity requirements specified by this field are not met at scheduling
                                time, the pod will not be scheduled onto the node. If the affinity requirements
                                specified by this field cease to be met at some point during pod execution (e.g.
                                due to a pod label update), the system may or may not try to eventually evict the
                                pod from its node. When there are multiple elements, the lists of nodes
                                corresponding to each podAffinityTerm are intersected, i.e. all terms must be satisfied.
                              items:
                                description: >-
                                  Defines a set of pods (namely those matching the labelSelector relative to the
                                  given namespace(s)) that this pod should be co-located (affinity) or not
                                  co-located (anti-affinity) with, where co-located is defined as running on a node whose
                                  value of the label with key <topologyKey> matches that of any node on which a pod
                                  of the set of pods is running
                                properties:
                                  labelSelector:
                                    description: >-
                                      A label query over a set of resources, in this case pods. If it's null, this
                                      PodAffinityTerm matches with no Pods.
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
                                  matchLabelKeys:
                                    description: >-
                                      MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                      into consideration. The keys are used to lookup values from the incoming pod
                                      labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                      select the group of existing pods which pods will be taken into consideration for
                                      the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                      labels will be ignored. The default value is empty. The same key is forbidden to
                                      exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                      set when labelSelector isn't set.
                                    items:
                                      type: string
                                    type: array
                                  mismatchLabelKeys:
                                    description: >-
                                      MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                      into consideration. The keys are used to lookup values from the incoming pod
                                      labels, those key-value labels are merged with `labelSelector` as `key notin
                                      (value)` to select the group of existing pods which pods will be taken into
                                      consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                      incoming pod labels will be ignored. The default value is empty. The same key is
                                      forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                      cannot be set when labelSelector isn't set.
                                    items:
                                      type: string
                                    type: array
                                  namespaceSelector:
                                    description: >-
                                      A label query over the set of namespaces that the term applies to. The term is
                                      applied to the union of the namespaces selected by this field and the ones listed
                                      in the namespaces field. null selector and null or empty namespaces list means
                                      "this pod's namespace". An empty selector ({}) matches all namespaces.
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
                                  namespaces:
                                    description: >-
                                      namespaces specifies a static list of namespace names that the term applies to.
                                      The term is applied to the union of the namespaces listed in this field and the
                                      ones selected by namespaceSelector. null or empty namespaces list and null
                                      namespaceSelector means "this pod's namespace".
                                    items:
                                      type: string
                                    type: array
                                  topologyKey:
                                    description: >-
                                      This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                      the pods matching the labelSelector in the specified namespaces, where
                                      co-located is defined as running on a node whose value of the label with key topologyKey
                                      matches that of any node on which any of the selected pods is running. Empty
                                      topologyKey is not allowed.
                                    type: string
                                required:
                                - topologyKey
                                type: object
                              type: array
                          type: object
                        podAntiAffinity:
                          description: >-
                            Describes pod anti-affinity scheduling rules (e.g. avoid putting this pod in
                            the same node, zone, etc. as some other pod(s)).
                          properties:
                            preferredDuringSchedulingIgnoredDuringExecution:
                              description: >-
                                The scheduler will prefer to schedule pods to nodes that satisfy the
                                anti-affinity expressions specified by this field, but it may choose a node that violates
                                one or more of the expressions. The node that is most preferred is the one with
                                the greatest sum of weights, i.e. for each node that meets all of the scheduling
                                requirements (resource request, requiredDuringScheduling anti-affinity expressions,
                                etc.), compute a sum by iterating through the elements of this field and
                                subtracting "weight" from the sum if the node has pods which matches the corresponding
                                podAffinityTerm; the node(s) with the highest sum are the most preferred.
                              items:
                                description: >-
                                  The weights of all of the matched WeightedPodAffinityTerm fields are added
                                  per-node to find the most preferred node(s)
                                properties:
                                  podAffinityTerm:
                                    description: Required. A pod affinity term, associated with the corresponding weight.
                                    properties:
                                      labelSelector:
                                        description: >-
                                          A label query over a set of resources, in this case pods. If it's null, this
                                          PodAffinityTerm matches with no Pods.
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
                                      matchLabelKeys:
                                        description: >-
                                          MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                          into consideration. The keys are used to lookup values from the incoming pod
                                          labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                          select the group of existing pods which pods will be taken into consideration for
                                          the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                          labels will be ignored. The default value is empty. The same key is forbidden to
                                          exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                          set when labelSelector isn't set.
                                        items:
                                          type: string
                                        type: array
                                      mismatchLabelKeys:
                                        description: >-
                                          MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                          into consideration. The keys are used to lookup values from the incoming pod
                                          labels, those key-value labels are merged with `labelSelector` as `key notin
                                          (value)` to select the group of existing pods which pods will be taken into
                                          consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                          incoming pod labels will be ignored. The default value is empty. The same key is
                                          forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                          cannot be set when labelSelector isn't set.
                                        items:
                                          type: string
                                        type: array
                                      namespaceSelector:
                                        description: >-
                                          A label query over the set of namespaces that the term applies to. The term is
                                          applied to the union of the namespaces selected by this field and the ones listed
                                          in the namespaces field. null selector and null or empty namespaces list means
                                          "this pod's namespace". An empty selector ({}) matches all namespaces.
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
                                      namespaces:
                                        description: >-
                                          namespaces specifies a static list of namespace names that the term applies to.
                                          The term is applied to the union of the namespaces listed in this field and the
                                          ones selected by namespaceSelector. null or empty namespaces list and null
                                          namespaceSelector means "this pod's namespace".
                                        items:
                                          type: string
                                        type: array
                                      topologyKey:
                                        description: >-
                                          This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                          the pods matching the labelSelector in the specified namespaces, where
                                          co-located is defined as running on a node whose value of the label with key topologyKey
                                          matches that of any node on which any of the selected pods is running. Empty
                                          topologyKey is not allowed.
                                        type: string
                                    required:
                                    - topologyKey
                                    type: object
                                  weight:
                                    description: >-
                                      weight associated with matching the corresponding podAffinityTerm, in the range
                                      1-100.
                                    format: int32
                                    maximum: 2147483647.0
                                    minimum: -2147483648.0
                                    type: integer
                                required:
                                - podAffinityTerm
                                - weight
                                type: object
                              type: array
                            requiredDuringSchedulingIgnoredDuringExecution:
                              description: >-
                                If the anti-affinity requirements specified by this field are not met at
                                scheduling time, the pod will not be scheduled onto the node. If the anti-affinity
                                requirements specified by this field cease to be met at some point during pod
                                execution (e.g. due to a pod label update), the system may or may not try to eventually
                                evict the pod from its node. When there are multiple elements, the lists of nodes
                                corresponding to each podAffinityTerm are intersected, i.e. all terms must be
                                satisfied.
                              items:
                                description: >-
                                  Defines a set of pods (namely those matching the labelSelector relative to the
                                  given namespace(s)) that this pod should be co-located (affinity) or not
                                  co-located (anti-affinity) with, where co-located is defined as running on a node whose
                                  value of the label with key <topologyKey> matches that of any node on which a pod
                                  of the set of pods is running
                                properties:
                                  labelSelector:
                                    description: >-
                                      A label query over a set of resources, in this case pods. If it's null, this
                                      PodAffinityTerm matches with no Pods.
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
                                  matchLabelKeys:
                                    description: >-
                                      MatchLabelKeys is a set of pod label keys to select which pods will be taken
                                      into consideration. The keys are used to lookup values from the incoming pod
                                      labels, those key-value labels are merged with `labelSelector` as `key in (value)` to
                                      select the group of existing pods which pods will be taken into consideration for
                                      the incoming pod's pod (anti) affinity. Keys that don't exist in the incoming pod
                                      labels will be ignored. The default value is empty. The same key is forbidden to
                                      exist in both matchLabelKeys and labelSelector. Also, matchLabelKeys cannot be
                                      set when labelSelector isn't set.
                                    items:
                                      type: string
                                    type: array
                                  mismatchLabelKeys:
                                    description: >-
                                      MismatchLabelKeys is a set of pod label keys to select which pods will be taken
                                      into consideration. The keys are used to lookup values from the incoming pod
                                      labels, those key-value labels are merged with `labelSelector` as `key notin
                                      (value)` to select the group of existing pods which pods will be taken into
                                      consideration for the incoming pod's pod (anti) affinity. Keys that don't exist in the
                                      incoming pod labels will be ignored. The default value is empty. The same key is
                                      forbidden to exist in both mismatchLabelKeys and labelSelector. Also, mismatchLabelKeys
                                      cannot be set when labelSelector isn't set.
                                    items:
                                      type: string
                                    type: array
                                  namespaceSelector:
                                    description: >-
                                      A label query over the set of namespaces that the term applies to. The term is
                                      applied to the union of the namespaces selected by this field and the ones listed
                                      in the namespaces field. null selector and null or empty namespaces list means
                                      "this pod's namespace". An empty selector ({}) matches all namespaces.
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
                                  namespaces:
                                    description: >-
                                      namespaces specifies a static list of namespace names that the term applies to.
                                      The term is applied to the union of the namespaces listed in this field and the
                                      ones selected by namespaceSelector. null or empty namespaces list and null
                                      namespaceSelector means "this pod's namespace".
                                    items:
                                      type: string
                                    type: array
                                  topologyKey:
                                    description: >-
                                      This pod should be co-located (affinity) or not co-located (anti-affinity) with
                                      the pods matching the labelSelector in the specified namespaces, where
                                      co-located is defined as running on a node whose value of the label with key topologyKey
                                      matches that of any node on which any of the selected pods is running. Empty
                                      topologyKey is not allowed.
                                    type: string
                                required:
                                - topologyKey
                                type: object
                              type: array
                          type: object
                      type: object
                    annotations:
                      additionalProperties:
                        type: string
                      description: Added to the pods' annotations.
                      type: object
                    labels:
                      additionalProperties:
                        type: string
                      description: >-
                        Added to the pods' labels. Labels that the source's selector names keep their
                        value.
                      type: object
                    max:
                      description: The maximum replica count. If unset, this tier receives all remaining replicas.
                      format: int32
                      maximum: 2147483647.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    min:
                      description: >-
                        The minimum replica count. A unit has no replicas until the preceding tiers
                        reach their `max`.
                      format: int32
                      maximum: 2147483647.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    name:
                      description: The clone is named `<source>-unit-<name>`.
                      type: string
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: Added to the pods' node selector.
                      type: object
                    tolerations:
                      description: Added to the pods' tolerations.
                      items:
                        description: >-
                          The pod this Toleration is attached to tolerates any taint that matches the
                          triple <key,value,effect> using the matching operator <operator>.
                        properties:
                          effect:
                            description: >-
                              Effect indicates the taint effect to match. Empty means match all taint
                              effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                            type: string
                          key:
                            description: >-
                              Key is the taint key that the toleration applies to. Empty means match all
                              taint keys. If the key is empty, operator must be Exists; this combination means to
                              match all values and all keys.
                            type: string
                          operator:
                            description: >-
                              Operator represents a key's relationship to the value. Valid operators are
                              Exists, Equal, Lt, and Gt. Defaults to Equal. Exists is equivalent to wildcard for
                              value, so that a pod can tolerate all taints of a particular category. Lt and Gt
                              perform numeric comparisons (requires feature gate
                              TaintTolerationComparisonOperators).
                            type: string
                          tolerationSeconds:
                            description: >-
                              TolerationSeconds represents the period of time the toleration (which must be
                              of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                              default, it is not set, which means tolerate the taint forever (do not evict). Zero
                              and negative values will be treated as 0 (evict immediately) by the system.
                            format: int64
                            type: integer
                          value:
                            description: >-
                              Value is the taint value the toleration matches to. If the operator is Exists,
                              the value should be empty, otherwise just a regular string.
                            type: string
                        type: object
                      type: array
                  required:
                  - name
                  type: object
                type: array
              replicas:
                description: The total replica count. Defaults to the number of replicas that already run.
                format: int32
                maximum: 2147483647.0
                minimum: 0.0
                nullable: true
                type: integer
              sourceTarget:
                description: >-
                  The Deployment that receives replicas first and that the units clone. It is in
                  the ElasticWorkload's namespace.
                properties:
                  apiVersion:
                    default: apps/v1
                    description: Only `apps/v1` is supported.
                    type: string
                  kind:
                    description: Only `Deployment` is supported.
                    type: string
                  max:
                    description: The maximum replica count. If unset, this tier receives all remaining replicas.
                    format: int32
                    maximum: 2147483647.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  min:
                    description: >-
                      The minimum replica count. A unit has no replicas until the preceding tiers
                      reach their `max`.
                    format: int32
                    maximum: 2147483647.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  name:
                    type: string
                required:
                - kind
                - name
                type: object
              spillover:
                description: >-
                  If set, the next unit runs a substitute for each replica that stays
                  unschedulable, until that replica runs.
                nullable: true
                properties:
                  afterSeconds:
                    default: 300
                    description: >-
                      How long a replica must be unschedulable before it spills over. It should
                      exceed the startup time of a node.
                    format: int32
                    maximum: 2147483647.0
                    minimum: 1.0
                    type: integer
                type: object
            required:
            - sourceTarget
            type: object
          status:
            nullable: true
            properties:
              conditions:
                default: []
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
              elasticUnitsStatus:
                default: []
                items:
                  properties:
                    desiredReplicas:
                      description: The `spec.replicas` of this tier's Deployment.
                      format: int32
                      type: integer
                    name:
                      type: string
                    updateTimestamp:
                      description: When `desiredReplicas` last changed.
                      format: date-time
                      type: string
                  required:
                  - desiredReplicas
                  - name
                  - updateTimestamp
                  type: object
                type: array
              observedGeneration:
                default: 0
                format: int64
                type: integer
              readyReplicas:
                default: 0
                format: int32
                type: integer
              replicas:
                default: 0
                description: The pod count of all tiers.
                format: int32
                type: integer
              resets:
                description: >-
                  The most recent changes that other field managers made to the source's
                  `spec.replicas`.
                nullable: true
                properties:
                  count:
                    format: int32
                    type: integer
                  generation:
                    description: The source's generation after the last change.
                    format: int64
                    type: integer
                  lastTime:
                    description: >-
                      Time is a wrapper around time.Time which supports correct marshaling to YAML
                      and JSON.  Wrappers are provided for many of the factory methods that the time
                      package offers.
                    format: date-time
                    type: string
                  manager:
                    description: The field manager that made the last change.
                    type: string
                required:
                - count
                - generation
                - lastTime
                - manager
                type: object
              selector:
                default: ""
                description: Selects the pods of all tiers.
                type: string
              sourceTarget:
                nullable: true
                properties:
                  apiVersion:
                    type: string
                  desiredReplicas:
                    description: The `spec.replicas` of this tier's Deployment.
                    format: int32
                    type: integer
                  kind:
                    type: string
                  name:
                    type: string
                  updateTimestamp:
                    description: When `desiredReplicas` last changed.
                    format: date-time
                    type: string
                required:
                - apiVersion
                - desiredReplicas
                - kind
                - name
                - updateTimestamp
                type: object
              split:
                default: ""
                description: The desired replicas of each tier, such as `4+2`.
                type: string
            type: object
        required:
        - spec
        title: ElasticWorkload
        type: object
        x-kubernetes-validations:
        - fieldPath: .spec.sourceTarget.name
          message: cannot change while the source is split; delete the ElasticWorkload first
          rule: "!has(oldSelf.status) || !has(oldSelf.status.sourceTarget) || self.spec.sourceTarget.name == oldSelf.spec.sourceTarget.name"
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
