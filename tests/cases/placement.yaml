# Placement cases for KubeFed and PlacementRule.
# Model-derived: a model worked them out from the upstream code. The upstream controllers were not run.
#
# Each case has `name`, `input` and `expect`. Compare name lists as sets. `expect` is what reconciler
# should return. It equals the upstream result, except where a case also has `upstream`: that key holds
# the result of an upstream defect and is not to be asserted.
#
# `kubefed` input:
#   clusters            name -> labels
#   placement           {clusterNames, clusterSelector}; null means there is no placement object
#   namespaced          default false; if true, namespacePlacement (same shape) applies
#   limitedScope        default false; the control plane serves a single namespace
#   unready             clusters that are not ready (final KubeFed semantics)
#   template, overrides the object and its per-cluster JSON patches
# `kubefed` expect: selected and unselected, or error: true (nothing is written or deleted); optionally
#   untouched (no write and no delete) and rendered (cluster -> object, before the managed label).
#
# `placementRule` input:
#   clusters            name -> labels; managed clusters, which have no namespace, listed in name order
#   deployers           [{name, namespace, type}], none with a placementTarget
#   spec                a PlacementRuleSpec; `alphabet` and `veto` are the built-in advisors
#   external            advisor name -> {target: score}; each round that advisor recommends those of its
#                       targets that are still candidates; a null score is a recommendation without one
#   previous            status.decisions before the run; default none
# `placementRule` expect: decisions and eliminators once no further round changes them.

kubefed:
  - name: names-win-and-unknown-names-drop
    input:
      clusters: &fleet
        ams: {env: prod, zone: eu}
        bog: {env: prod, zone: sa}
        cph: {env: test, zone: eu}
        del: {}
      placement:
        clusterNames: [cph, ghost, cph]
        clusterSelector: {matchLabels: {env: prod}}
    expect: {selected: [cph], unselected: [ams, bog, del]}

  - name: empty-names-disable-the-selector
    input:
      clusters: *fleet
      placement: {clusterNames: [], clusterSelector: {}}
    expect: {selected: [], unselected: [ams, bog, cph, del]}

  - name: null-names-and-empty-selector-select-all
    input:
      clusters: *fleet
      placement: {clusterNames: null, clusterSelector: {}}
    expect: {selected: [ams, bog, cph, del], unselected: []}

  - name: neither-names-nor-selector
    input:
      clusters: *fleet
      placement: {}
    expect: {selected: [], unselected: [ams, bog, cph, del]}

  - name: notin-matches-a-missing-label
    input:
      clusters: *fleet
      placement:
        clusterSelector:
          matchExpressions:
            - {key: env, operator: NotIn, values: [test]}
            - {key: zone, operator: NotIn, values: [sa]}
    expect: {selected: [ams, del], unselected: [bog, cph]}

  - name: invalid-selector-is-an-error
    input:
      clusters: *fleet
      placement:
        clusterSelector: {matchExpressions: [{key: env, operator: In, values: []}]}
    expect: {error: true}

  - name: namespace-placement-intersects
    input:
      clusters: *fleet
      namespaced: true
      placement: {clusterSelector: {matchLabels: {env: prod}}}
      namespacePlacement: {clusterNames: [bog, cph]}
    expect: {selected: [bog], unselected: [ams, cph, del]}

  - name: no-namespace-placement-cluster-wide
    input:
      clusters: *fleet
      namespaced: true
      placement: {clusterNames: [ams, del]}
      namespacePlacement: null
    expect: {selected: [], unselected: [ams, bog, cph, del]}

  - name: no-namespace-placement-limited-scope
    input:
      clusters: *fleet
      namespaced: true
      limitedScope: true
      placement: {clusterNames: [ams, del]}
      namespacePlacement: null
    expect: {selected: [ams, del], unselected: [bog, cph]}

  - name: blank-namespace-placement-blocks-limited-scope
    input:
      clusters: *fleet
      namespaced: true
      limitedScope: true
      placement: {clusterNames: [ams, del]}
      namespacePlacement: {}
    expect: {selected: [], unselected: [ams, bog, cph, del]}

  - name: unready-clusters-are-left-alone
    input:
      clusters: *fleet
      unready: [bog, del]
      placement: {clusterSelector: {matchLabels: {env: prod}}}
    expect: {selected: [ams, bog], unselected: [cph, del], untouched: [bog, del]}

  - name: overrides-patch-but-do-not-select
    input:
      clusters: *fleet
      placement: {clusterNames: [ams, bog]}
      template: {apiVersion: example.test/v1, kind: Queue, metadata: {name: mail}, spec: {workers: 2, topics: [in, out]}}
      overrides:
        - clusterName: bog
          clusterOverrides:
            - {path: /spec/workers, value: 7}
            - {op: remove, path: /spec/topics/0}
            - {op: add, path: /spec/topics/-, value: retry}
        - clusterName: cph
          clusterOverrides: [{path: /spec/workers, value: 9}]
    expect:
      selected: [ams, bog]
      unselected: [cph, del]
      rendered:
        ams: {apiVersion: example.test/v1, kind: Queue, metadata: {name: mail}, spec: {workers: 2, topics: [in, out]}}
        bog: {apiVersion: example.test/v1, kind: Queue, metadata: {name: mail}, spec: {workers: 7, topics: [out, retry]}}

placementRule:
  - name: targets-and-labels-are-anded
    input:
      clusters: &grove
        ash: {tier: gold}
        elm: {tier: gold}
        fir: {tier: gold}
        oak: {tier: tin}
      spec:
        targets: [{name: elm}, {name: oak}]
        targetLabels: {matchLabels: {tier: gold}}
    expect: {decisions: [elm], eliminators: []}

  - name: deployers-of-the-type-are-the-targets
    input:
      clusters: *grove
      deployers:
        - {name: batch-a, namespace: north, type: batch}
        - {name: vm-a, namespace: north, type: vm}
        - {name: vm-b, namespace: south, type: vm}
      spec: {deployerType: vm, targets: [{namespace: north}]}
    expect: {decisions: [vm-a], eliminators: []}

  - name: without-replicas-only-predicates-count
    input:
      clusters: *grove
      spec:
        targets: []
        advisors:
          - {name: veto, type: predicate, rules: {resources: [{name: fir}, {}]}}
          - {name: cost}
      external: {cost: {oak: 100}}
    expect: {decisions: [ash, elm, oak], eliminators: []}

  - name: consensus-decides-without-eliminating
    input:
      clusters: *grove
      spec: {replicas: 2, advisors: [{name: alphabet}]}
    expect: {decisions: [ash, elm], eliminators: []}

  - name: veto-forces-a-second-round
    input:
      clusters: *grove
      spec:
        replicas: 2
        advisors:
          - {name: alphabet}
          - {name: veto, type: predicate, rules: {resources: [{name: ash}]}}
    expect: {decisions: [elm, fir], eliminators: [ash]}

  - name: veto-of-everyone-clears-the-decision
    input:
      clusters: *grove
      previous: [oak]
      spec:
        replicas: 1
        targetLabels: {matchLabels: {tier: tin}}
        advisors: [{name: veto, type: predicate, rules: {resources: [{name: oak}]}}]
    expect: {decisions: [], eliminators: []}

  - name: predicates-leave-fewer-than-replicas
    input:
      clusters: *grove
      spec:
        replicas: 3
        advisors:
          - {name: veto, type: predicate, rules: {resources: [{name: ash}]}}
          - {name: audit, type: predicate}
      external: {audit: {ash: null, elm: null, oak: 0}}
    expect: {decisions: [elm, oak], eliminators: [ash, fir]}

  - name: weights-settle-a-disagreement
    # Totals: ash 45, elm 100 (default weight), fir 45 + 65, oak 65.
    input:
      clusters: *grove
      spec:
        replicas: 2
        advisors: [{name: cost, weight: 45}, {name: latency, weight: 65}, {name: carbon}]
      external:
        cost: {ash: 100, fir: 100}
        latency: {fir: null, oak: null}
        carbon: {elm: 100}
    expect: {decisions: [elm, fir], eliminators: [ash, oak]}

  - name: decision-weight-keeps-the-incumbent
    # Totals: ash 30, elm 30 + 55, fir 55 + 100.
    input:
      clusters: *grove
      previous: [fir]
      spec:
        replicas: 1
        targetLabels: {matchLabels: {tier: gold}}
        advisors: [{name: cost, weight: 30}, {name: latency, weight: 55}, {name: spare, weight: 0}]
      external:
        cost: {ash: 100, elm: 100}
        latency: {elm: 100, fir: 100}
        spare: {fir: 100}
    expect: {decisions: [fir], eliminators: [ash, elm]}

  - name: low-decision-weight-lets-the-workload-move
    # Totals: ash 30, elm 30 + 55, fir 55 + 12.
    input:
      clusters: *grove
      previous: [fir]
      spec:
        replicas: 1
        decisionWeight: 12
        targetLabels: {matchLabels: {tier: gold}}
        advisors: [{name: cost, weight: 30}, {name: latency, weight: 55}, {name: spare, weight: 0}]
      external:
        cost: {ash: 100, elm: 100}
        latency: {elm: 100, fir: 100}
        spare: {fir: 100}
    expect: {decisions: [elm], eliminators: [ash, fir]}

  - name: partial-scores-count
    # Totals: ash 95 + 90, elm 100 + 5. Upstream truncates them to 0 and 100.
    input:
      clusters: {ash: {}, elm: {}}
      spec: {replicas: 1, advisors: [{name: cost}, {name: latency}]}
      external:
        cost: {ash: 95, elm: 100}
        latency: {ash: 90, elm: 5}
    expect: {decisions: [ash], eliminators: [elm]}
    upstream: {decisions: [elm], eliminators: [ash]}

  - name: consensus-does-not-bypass-stickiness
    # Totals: ash 35, oak 100.
    input:
      clusters: {ash: {}, oak: {}}
      previous: [oak]
      spec: {replicas: 1, advisors: [{name: alphabet, weight: 35}]}
    expect: {decisions: [oak], eliminators: [ash]}
    upstream: {decisions: [ash], eliminators: []}

  - name: ties-keep-the-first-names
    input:
      clusters: *grove
      spec: {replicas: 2}
    expect: {decisions: [ash, elm], eliminators: [fir, oak]}
    upstream: {decisions: [fir, oak], eliminators: [ash, elm]}

  - name: no-candidates-clears-the-decision
    input:
      clusters: *grove
      previous: [elm]
      spec: {targetLabels: {matchLabels: {tier: bronze}}}
    expect: {decisions: [], eliminators: []}
    upstream: {decisions: [elm], eliminators: []}

  - name: local-cluster-is-ignored
    input:
      clusters: {ash: {}, local-cluster: {}}
      spec: {replicas: 5}
    expect: {decisions: [ash], eliminators: []}
    upstream: {decisions: [ash, local-cluster], eliminators: []}
