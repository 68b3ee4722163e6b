# Limits, partitions, rollout passes and summaries as Fleet computes them. Model-derived from Fleet's source,
# not recorded from a running Fleet. `expect` is Fleet's result; test_rollout.py lists where ours differs.
# In `release` and `summary` every cluster's desired release is v2, and `is` names its record, if it has one.

records:  # `failed`: the last install attempt returned an error. `drifted`: live objects differ.
  old:         {staged: v1, released: v1, applied: v1, ready: true}
  old-broken:  {staged: v1, released: v1, applied: v1, ready: false}
  old-drifted: {staged: v1, released: v1, applied: v1, ready: true, drifted: true}
  held:        {staged: v2, released: v1, applied: v1, ready: true}
  updating:    {staged: v2, released: v2, applied: v1, ready: true}
  failing:     {staged: v2, released: v2, applied: v1, ready: true, failed: true}
  new-broken:  {staged: v2, released: v2, applied: v2, ready: false, drifted: true}
  new-drifted: {staged: v2, released: v2, applied: v2, ready: true, drifted: true}
  done:        {staged: v2, released: v2, applied: v2, ready: true}

limit:
  - id: limit-first-non-null-or-everything
    rows:
      - {count: 13, values: [], expect: 13}
      - {count: 13, values: [null, 4, 9], expect: 4}
  - id: limit-percent-rounds-down
    rows:
      - {count: 19, values: ["30%"], expect: 5}
      - {count: 44, values: ["12.5%"], expect: 5}
  - id: limit-percent-is-at-least-one
    rows:
      - {count: 6, values: ["5%"], expect: 1}
      - {count: 60, values: ["0%"], expect: 1}
  - id: limit-integer-zero-stays-zero
    rows:
      - {count: 6, values: [0], expect: 0}
      - {count: 0, values: [0], expect: 1}
  - id: limit-is-clamped
    rows:
      - {count: 6, values: [11], expect: 6}
      - {count: 6, values: [-2], expect: 0}
      - {count: 6, values: ["250%"], expect: 6}
  - id: limit-strings
    rows:
      - {count: 6, values: ["11"], expect: 11}
      - {count: 6, values: ["0"], expect: error}
      - {count: 6, values: [half], expect: error}
      - {count: 0, values: [half], expect: 1}

partitions:
  - id: auto-below-threshold
    strategy: {autoPartitionSize: 7, maxUnavailable: "10%"}
    clusters: 199
    expect: [{name: All, size: 199, budget: 19}]
  - id: auto-default-leaves-a-remainder
    strategy: {}
    clusters: 203
    expect:
      - {name: Partition 0 - 50, size: 50, budget: 50}
      - {name: Partition 50 - 100, size: 50, budget: 50}
      - {name: Partition 100 - 150, size: 50, budget: 50}
      - {name: Partition 150 - 200, size: 50, budget: 50}
      - {name: Partition 200 - 203, size: 3, budget: 3}
  - id: auto-off-by-size-zero
    strategy: {autoPartitionSize: 0}
    clusters: 230
    expect: [{name: All, size: 230, budget: 230}]
  - id: auto-at-threshold-sorts-bytewise
    strategy: {autoPartitionThreshold: 3, autoPartitionSize: 2, maxUnavailable: 2}
    clusters: {n2: {}, n10: {}, n1: {}}
    expect:
      - {name: Partition 0 - 2, members: [n1, n10], budget: 2}
      - {name: Partition 2 - 3, members: [n2], budget: 1}
  - id: manual-overlap-fallback-and-empty
    strategy:
      maxUnavailable: "70%"
      partitions:
        - {name: pilot, clusterGroup: pilots, maxUnavailable: 0}
        - {name: no-criteria}
        - {name: everyone, clusterSelector: {}}
    groups: {pilots: {selector: {matchLabels: {ring: pilot}}}}
    clusters: {ash: {}, birch: {labels: {ring: pilot}}, cedar: {}}
    expect:
      - {name: pilot, members: [birch], budget: 0}
      - {name: no-criteria, members: [], budget: 1}
      - {name: everyone, members: [ash, birch, cedar], budget: 2}

release:
  - id: defaults-release-everything
    strategy: {}
    clusters: {ash: {is: old}, birch: {is: old}, cedar: {is: old}}
    expect: {released: [ash, birch, cedar], held: [], unavailablePartitions: 0}
  - id: budget-releases-in-name-order
    strategy: {maxUnavailable: 2}
    clusters: {elm: {is: old}, cedar: {is: old}, birch: {is: old}, ash: {is: old}}
    expect: {released: [ash, birch], held: [cedar, elm], unavailablePartitions: 1}
  - id: a-finished-cluster-frees-one-slot
    strategy: {maxUnavailable: 2}
    clusters: {ash: {is: done}, birch: {is: updating}, cedar: {is: held}, elm: {is: held}}
    expect: {released: [cedar], held: [elm], unavailablePartitions: 1}
  - id: a-bad-version-stops-at-the-budget
    strategy: {maxUnavailable: 2}
    clusters: {ash: {is: new-broken}, birch: {is: failing}, cedar: {is: held}}
    expect: {released: [], held: [cedar], unavailablePartitions: 1}
  - id: broken-clusters-use-the-budget-but-update
    strategy: {maxUnavailable: 1}
    clusters: {ash: {is: old}, birch: {is: old-broken}, cedar: {is: old-broken}}
    expect: {released: [birch, cedar], held: [ash], unavailablePartitions: 1}
  - id: drift-is-not-unavailability
    strategy: {maxUnavailable: 1}
    clusters: {ash: {is: new-drifted}, birch: {is: old}, cedar: {is: old-drifted}}
    expect: {released: [birch], held: [cedar], unavailablePartitions: 1}
  - id: first-installs-ignore-the-budget
    strategy: {maxUnavailable: 1}
    clusters: {ash: {}, birch: {}, cedar: {is: old}}
    expect: {created: [ash, birch], released: [ash, birch, cedar], held: [], unavailablePartitions: 1}
  - id: max-new-paces-first-installs
    strategy: {maxNew: 2}
    clusters: {ash: {}, birch: {}, cedar: {}, elm: {is: old}}
    expect: {created: [ash, birch], released: [ash, birch, elm], held: [], unavailablePartitions: 0}
  - id: paused-clusters-are-staged-only
    strategy: {maxUnavailable: 1}
    clusters: {ash: {is: old, paused: true}, birch: {paused: true}, cedar: {is: old}}
    expect: {created: [birch], released: [cedar], held: [ash, birch], unavailablePartitions: 1}
  - id: an-offline-cluster-keeps-its-slot  # ash was released and has not reported since
    strategy: {maxUnavailable: 1}
    clusters: {ash: {is: updating}, birch: {is: held}}
    expect: {released: [], held: [birch], unavailablePartitions: 1}
  - id: a-closed-gate-leaves-later-partitions-unstaged
    strategy:
      partitions:
        - {name: first, maxUnavailable: 1, clusterSelector: {matchLabels: {wave: a}}}
        - {name: second, clusterSelector: {matchLabels: {wave: b}}}
    clusters:
      ash: {is: old-broken, labels: {wave: b}}
      birch: {is: old, labels: {wave: a}}
      cedar: {is: old, labels: {wave: a}}
    expect: {released: [birch], held: [cedar], unavailablePartitions: 1}
  - id: the-gate-opens-before-the-last-member-finishes
    strategy:
      partitions:
        - {name: first, maxUnavailable: 1, clusterSelector: {matchLabels: {wave: a}}}
        - {name: second, clusterSelector: {matchLabels: {wave: b}}}
    clusters:
      ash: {is: old, labels: {wave: b}}
      birch: {is: done, labels: {wave: a}}
      cedar: {is: held, labels: {wave: a}}
    expect: {released: [cedar, ash], held: [], unavailablePartitions: 0}
  - id: a-broken-single-canary-does-not-gate
    strategy:
      partitions:
        - {name: canary, maxUnavailable: "0%", clusterName: ash}
        - {name: rest, clusterName: birch}
    clusters: {ash: {is: new-broken}, birch: {is: old}}
    expect: {released: [birch], held: [], unavailablePartitions: 0}
  - id: budget-zero-never-updates
    strategy:
      partitions:
        - {name: canary, maxUnavailable: 0, clusterName: ash}
        - {name: rest, clusterName: birch}
    clusters: {ash: {is: old}, birch: {is: old}}
    expect: {released: [], held: [ash], unavailablePartitions: 1}
  - id: one-unavailable-partition-is-tolerated
    strategy:
      maxUnavailablePartitions: 1
      partitions:
        - {name: one, maxUnavailable: 0, clusterName: ash}
        - {name: two, maxUnavailable: 0, clusterName: birch}
        - {name: three, maxUnavailable: 0, clusterName: cedar}
    clusters: {ash: {}, birch: {}, cedar: {}}
    expect: {created: [ash, birch], released: [ash, birch], held: [], unavailablePartitions: 2}
  - id: clusters-in-no-partition-stay-put-and-use-budget
    strategy:
      maxUnavailable: 1
      partitions: [{name: only, clusterName: ash}]
    clusters: {ash: {is: old}, birch: {is: old-broken}, cedar: {}}
    expect: {released: [], held: [ash], unavailablePartitions: 0}

summary:
  - id: all-ready
    clusters: {ash: {is: done}, birch: {is: done}}
    expect: {desiredReady: 2, ready: 2, state: ""}
  - id: an-error-outranks-the-rest
    clusters: {ash: {}, birch: {is: updating}, cedar: {is: failing}, elm: {is: done}}
    expect: {desiredReady: 4, ready: 1, pending: 1, waitApplied: 1, errApplied: 1, state: ErrApplied}
  - id: not-ready-hides-drift-but-modified-outranks-it
    clusters: {ash: {is: new-broken}, birch: {is: new-drifted}}
    expect: {desiredReady: 2, notReady: 1, modified: 1, state: Modified}
  - id: held-back-clusters-show-as-waiting
    clusters: {ash: {is: held}, birch: {is: old}}
    expect: {desiredReady: 2, waitApplied: 2, state: WaitApplied}
  - id: the-display-state-sees-ten-entries
    clusters: {a: {}, b: {}, c: {}, d: {}, e: {}, f: {}, g: {}, h: {}, i: {}, j: {}, k: {is: failing}}
    expect: {desiredReady: 11, pending: 10, errApplied: 1, state: Pending}
