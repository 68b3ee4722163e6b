# Target matching cases, model-derived from Fleet's code (rancher/fleet at 3b2c622ce); Fleet was not run.
# Each gives a GitRepo's targets, fleet.yaml, clusters and groups -> the customizations of each selected cluster.
match:
  - id: no-targets-means-group-default
    targets: []
    groups: {default: {selector: {matchLabels: {tier: shop}}}}
    clusters: {ash: {labels: {tier: shop}}, birch: {}}
    expect: {ash: []}
  - id: empty-selector-matches-and-no-criteria-does-not
    targets: [{clusterSelector: {}}]
    fleet:
      targetCustomizations:
        - {name: nothing, clusterSelector: null}
        - {name: any-group, clusterGroupSelector: {}}
    clusters: {ash: {}}
    expect: {ash: [any-group]}
  - id: criteria-are-anded-and-entries-ored
    targets:
      - {clusterName: ash, clusterSelector: {matchLabels: {zone: west}}}
      - {clusterName: harbour}
    clusters:
      ash: {labels: {zone: east}}
      birch: {labels: {zone: west}}
      c-71: {labels: {management.cattle.io/cluster-display-name: harbour}}
    expect: {c-71: []}
  - id: group-criteria-need-the-same-group
    targets: [{clusterGroup: shops}]
    fleet:
      targetCustomizations:
        - {name: split, clusterGroup: shops, clusterGroupSelector: {matchLabels: {sla: gold}}}
        - {name: gold, clusterGroupSelector: {matchLabels: {sla: gold}}}
    groups:
      shops: {selector: {}}
      coast: {selector: {matchLabels: {zone: west}}, labels: {sla: gold}}
    clusters: {ash: {labels: {zone: west}}, birch: {}}
    expect: {ash: [gold], birch: []}
  - id: first-match-wins-and-adds-no-clusters
    targets: [{clusterSelector: {matchExpressions: [{key: zone, operator: NotIn, values: [lab]}]}}]
    fleet:
      targetCustomizations:
        - {name: west, clusterSelector: {matchLabels: {zone: west}}}
        - {name: skip, clusterSelector: {matchLabels: {frozen: "true"}}, doNotDeploy: true}
        - {name: rest, clusterSelector: {}}
    clusters:
      ash: {labels: {zone: west, frozen: "true"}}
      birch: {labels: {frozen: "true"}}
      cedar: {}
      elm: {labels: {zone: lab}}
    expect: {ash: [west], cedar: [rest]}
  - id: all-matches-stacks-and-any-veto-counts
    targets: [{clusterSelector: {}}]
    fleet:
      targetCustomizationMode: AllMatches
      targetCustomizations:
        - {name: west, clusterSelector: {matchLabels: {zone: west}}}
        - {name: skip, clusterSelector: {matchLabels: {frozen: "true"}}, doNotDeploy: true}
        - {name: rest, clusterSelector: {}}
    clusters: {ash: {labels: {zone: west, frozen: "true"}}, birch: {labels: {zone: west}}}
    expect: {birch: [west, rest]}
  - id: override-targets-replace-the-gitrepo
    targets: [{clusterName: ash}]
    fleet:
      overrideTargets: [{clusterName: birch}]
      targetCustomizations: [{clusterSelector: {}}]
    clusters: {ash: {}, birch: {}}
    expect: {birch: [target000]}
