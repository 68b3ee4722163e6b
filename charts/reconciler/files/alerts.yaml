# Prometheus alert rules. docs/metrics.md describes them.
groups:
  - name: reconciler
    rules:
      - alert: ReconcilerDown
        expr: max by (job) (up{job=~".*reconciler.*"}) == 0 or absent(up{job=~".*reconciler.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No reconciler answers, so commits are not deployed and drift is not repaired.
      - alert: ReconcilerHasNoLeader
        expr: max by (job) (reconciler_leader) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica leads, so rollouts stand still. Check access to the home cluster.
      - alert: ReconcilerConfigurationRefused
        expr: max by (job) (reconciler_config_failing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The last edit of the configuration is refused. `reconciler status` says why.
      - alert: ReconcilerRepositoryFailing
        expr: max by (job, repo) (reconciler_repo_failing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Repository {{ $labels.repo }} cannot be fetched or scanned.
      - alert: ReconcilerTargetsFailing
        expr: sum by (job, repo) (reconciler_targets{state="ErrApplied"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} targets of {{ $labels.repo }} cannot be rendered or applied."
      - alert: ReconcilerTargetsNotReady
        expr: sum by (job, repo) (reconciler_targets{state=~"NotReady|WaitApplied|Pending"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} targets of {{ $labels.repo }} are not ready."
      - alert: ReconcilerClustersUnreachable
        expr: sum by (job) (reconciler_clusters{state="unreachable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} clusters do not answer."
      - alert: ReconcilerRolloutStopped
        expr: max by (job, repo) (reconciler_rollouts{phase="stopped"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A rollout of {{ $labels.repo }} has stopped. `reconciler explain` says why.
      - alert: ReconcilerApprovalWaiting
        expr: >-
          sum by (job, repo) (reconciler_held_objects)
          + max by (job, repo) (reconciler_rollouts{phase="awaiting_approval"}) > 0
        for: 4h
        labels: {severity: info}
        annotations:
          summary: A change to {{ $labels.repo }} waits for `reconciler approve`.
      - alert: ReconcilerDriftFight
        expr: sum by (job) (increase(reconciler_drift_repairs_total[10m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Something keeps changing managed objects. `reconciler history` names it.
      - alert: ReconcilerScheduleLate
        expr: >-
          histogram_quantile(0.9, sum by (instance, le) (rate(reconciler_schedule_lateness_seconds_bucket[10m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is overloaded. Give it more CPU, or add shards."
      - alert: ReconcilerNotificationsFailing
        expr: sum by (job) (increase(reconciler_notifications_total{result=~"failed|dropped"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Notifications cannot be delivered. The log says which.
