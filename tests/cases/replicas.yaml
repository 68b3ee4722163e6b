# Replica division cases.
# Model-derived: a model read Karmada's pkg/scheduler/core/assignment.go, division_algorithm.go,
# pkg/util/helper/binding.go and webstermethod.go (commit f8fdd02df) and computed the results with
# its own implementation of those rules. Karmada itself was not run on them.
#
# Each entry of `cases`:
#   name, why   identifier, and the rule the case pins down
#   strategy    Duplicated | StaticWeight | DynamicWeight | Aggregated
#   replicas    desired total (the count per cluster for Duplicated)
#   clusters    candidates left after filtering and spread constraints; order has no meaning
#   weights     staticWeightList as {clusters: [names], weight}; absent = no weightPreference
#   available   further replicas each cluster can take, beyond those it already runs
#   previous    last assignment; absent = first placement
#   fresh       true = a reschedule was requested; default false
#   uid         workload UID for the tie rule; default empty
#   expect      cluster -> replicas, compared as a map; clusters with 0 are left out
#   error       in place of expect: `unschedulable`
cases:
  - name: duplicated-ignores-capacity
    why: "Each cluster gets the full count, even one with no room."
    strategy: Duplicated
    replicas: 6
    clusters: [ash, birch]
    available: {ash: 50, birch: 0}
    expect: {ash: 6, birch: 6}

  - name: static-exact
    why: "The weights divide the count evenly."
    strategy: StaticWeight
    replicas: 20
    clusters: [ash, birch, cedar]
    weights: [{clusters: [ash], weight: 5}, {clusters: [birch], weight: 3}, {clusters: [cedar], weight: 2}]
    expect: {ash: 10, birch: 6, cedar: 4}

  - name: static-not-floor-plus-remainder
    why: "Flooring, then one extra each from the heaviest down, would yield 3, 2, 0."
    strategy: StaticWeight
    replicas: 5
    clusters: [ash, birch, cedar]
    weights: [{clusters: [ash], weight: 6}, {clusters: [birch], weight: 3}, {clusters: [cedar], weight: 2}]
    expect: {ash: 3, birch: 1, cedar: 1}

  - name: static-not-largest-remainder
    why: "The largest-remainder method would yield 4, 1, 0."
    strategy: StaticWeight
    replicas: 5
    clusters: [ash, birch, cedar]
    weights: [{clusters: [ash], weight: 85}, {clusters: [birch], weight: 8}, {clusters: [cedar], weight: 7}]
    expect: {ash: 5}

  - name: static-tie-fewer-replicas-wins
    why: "The second replica ties at 9/3 = 3/1 and goes to the cluster that has none."
    strategy: StaticWeight
    replicas: 2
    clusters: [ash, birch]
    weights: [{clusters: [ash], weight: 9}, {clusters: [birch], weight: 3}]
    expect: {ash: 1, birch: 1}

  - name: static-tie-no-uid
    why: "No weights means weight 1 each; with no UID the smaller name wins."
    strategy: StaticWeight
    replicas: 7
    clusters: [cedar, ash, birch]
    expect: {ash: 3, birch: 2, cedar: 2}

  - name: static-tie-even-hash
    why: "FNV-1a of the UID is even, so smaller names win."
    strategy: StaticWeight
    replicas: 8
    clusters: [ash, birch, cedar]
    uid: uid-2
    expect: {ash: 3, birch: 3, cedar: 2}

  - name: static-tie-odd-hash
    why: "FNV-1a of the UID is odd, so larger names win."
    strategy: StaticWeight
    replicas: 8
    clusters: [ash, birch, cedar]
    uid: uid-1
    expect: {ash: 2, birch: 3, cedar: 3}

  - name: static-zero-share-dropped
    why: "A cluster that wins nothing is left out of the result."
    strategy: StaticWeight
    replicas: 3
    clusters: [ash, birch]
    weights: [{clusters: [ash], weight: 15}, {clusters: [birch], weight: 1}]
    expect: {ash: 3}

  - name: static-highest-rule-wins
    why: "birch takes 4, not 1 or 5; cedar matches no rule; elm is not a candidate."
    strategy: StaticWeight
    replicas: 15
    clusters: [ash, birch, cedar]
    weights: [{clusters: [ash, birch], weight: 1}, {clusters: [birch, elm], weight: 4}]
    expect: {ash: 3, birch: 12}

  - name: static-no-rule-matches
    why: "When no candidate has a weight, all get weight 1."
    strategy: StaticWeight
    replicas: 10
    clusters: [ash, birch]
    weights: [{clusters: [elm], weight: 7}]
    expect: {ash: 5, birch: 5}

  - name: static-ignores-history-and-capacity
    why: "Only the weights and the UID count."
    strategy: StaticWeight
    replicas: 9
    clusters: [ash, birch]
    weights: [{clusters: [ash], weight: 2}, {clusters: [birch], weight: 1}]
    available: {ash: 0, birch: 40}
    previous: {birch: 9}
    expect: {ash: 6, birch: 3}

  - name: dynamic-first-placement
    why: "Free capacity is the weight."
    strategy: DynamicWeight
    replicas: 11
    clusters: [ash, birch, cedar]
    available: {ash: 26, birch: 13, cedar: 5}
    expect: {ash: 7, birch: 3, cedar: 1}

  - name: dynamic-not-enough-room
    why: "Nothing is placed when the total does not fit."
    strategy: DynamicWeight
    replicas: 14
    clusters: [ash, birch]
    available: {ash: 8, birch: 5}
    error: unschedulable

  - name: dynamic-scale-up-divides-the-difference
    why: "Only the 5 new replicas are divided."
    strategy: DynamicWeight
    replicas: 13
    clusters: [ash, birch, cedar]
    available: {ash: 2, birch: 7, cedar: 16}
    previous: {ash: 6, birch: 2}
    expect: {ash: 6, birch: 4, cedar: 3}

  - name: dynamic-scale-down-follows-previous
    why: "The previous counts are the weights; capacity is not read."
    strategy: DynamicWeight
    replicas: 7
    clusters: [ash, birch, cedar]
    available: {ash: 0, birch: 0, cedar: 90}
    previous: {ash: 9, birch: 4, cedar: 1}
    expect: {ash: 4, birch: 2, cedar: 1}

  - name: dynamic-same-total-stays
    why: "Nothing moves while the total is unchanged."
    strategy: DynamicWeight
    replicas: 8
    clusters: [ash, birch]
    available: {ash: 0, birch: 70}
    previous: {ash: 7, birch: 1}
    expect: {ash: 7, birch: 1}

  - name: dynamic-lost-cluster
    why: "The 4 replicas of elm are placed as a scale-up."
    strategy: DynamicWeight
    replicas: 10
    clusters: [ash, birch]
    available: {ash: 3, birch: 10}
    previous: {ash: 5, birch: 1, elm: 4}
    expect: {ash: 6, birch: 4}

  - name: dynamic-fresh
    why: "The weights are available + previous, 9 and 27, and all 8 are divided again."
    strategy: DynamicWeight
    replicas: 8
    clusters: [ash, birch]
    available: {ash: 2, birch: 26}
    previous: {ash: 7, birch: 1}
    fresh: true
    expect: {ash: 2, birch: 6}

  - name: aggregated-one-cluster
    why: "The roomiest cluster holds everything."
    strategy: Aggregated
    replicas: 9
    clusters: [ash, birch, cedar]
    available: {ash: 10, birch: 17, cedar: 4}
    expect: {birch: 9}

  - name: aggregated-shares-within-prefix
    why: "birch and ash are needed and share by capacity; birch is not filled first."
    strategy: Aggregated
    replicas: 19
    clusters: [ash, birch, cedar]
    available: {ash: 10, birch: 17, cedar: 4}
    expect: {ash: 7, birch: 12}

  - name: aggregated-scale-up-stays-put
    why: "A cluster in use comes before a roomier unused one."
    strategy: Aggregated
    replicas: 8
    clusters: [ash, birch]
    available: {ash: 4, birch: 60}
    previous: {ash: 5}
    expect: {ash: 8}

  - name: aggregated-scale-up-spills
    why: "ash cannot take all 6 new replicas, so they are divided 4 to 20 with birch."
    strategy: Aggregated
    replicas: 11
    clusters: [ash, birch, cedar]
    available: {ash: 4, birch: 20, cedar: 9}
    previous: {ash: 5}
    expect: {ash: 6, birch: 5}

  - name: aggregated-scale-down-consolidates
    why: "The largest previous share covers the new total."
    strategy: Aggregated
    replicas: 5
    clusters: [ash, birch, cedar]
    available: {ash: 30, birch: 0, cedar: 30}
    previous: {ash: 2, birch: 6, cedar: 3}
    expect: {birch: 5}
