apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: common}
spec:
  target:
    apiVersion: "*.toolkit.fluxcd.io/*"
    kind: [Kustomization, HelmRelease, GitRepository, OCIRepository, Bucket, HelmChart, HelmRepository]
  health:
    - {status: Healthy, condition: Ready, reason: "*Succeeded"}
    - {status: Suspended, when: self.spec.suspend, message: it is suspended}
    - {status: Degraded, condition: Stalled}
    - {status: Progressing, condition: Ready=False, reason: [DependencyNotReady, Progressing]}
    - {status: Degraded, condition: Ready=False}
    - {status: Progressing, condition: Reconciling}
    # An OCI HelmRepository is only an address, and gets no status.
    - {status: Healthy, when: "self.kind == 'HelmRepository' && self.spec.type == 'oci'"}
  retain:
    - path: spec.suspend
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: release-dependencies}
spec:
  target: {apiVersion: "*.toolkit.fluxcd.io/*", kind: [Kustomization, HelmRelease]}
  dependencies:
    references:
      - {kind: ServiceAccount, name: spec.serviceAccountName}
      - kind: ConfigMap
        name:
          - spec.valuesFrom[kind=ConfigMap].name
          - spec.postBuild.substituteFrom[kind=ConfigMap].name
      - kind: Secret
        name:
          - spec.valuesFrom[kind=Secret].name
          - spec.postBuild.substituteFrom[kind=Secret].name
          - spec.chart.spec.verify.secretRef.name
          - spec.decryption.secretRef.name
          - spec.kubeConfig.secretRef.name
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: source-dependencies}
spec:
  target: {apiVersion: source.toolkit.fluxcd.io/*, kind: [OCIRepository, Bucket, HelmChart, HelmRepository]}
  dependencies:
    references:
      - {kind: ServiceAccount, name: spec.serviceAccountName}
      - kind: Secret
        name: [spec.secretRef.name, spec.certSecretRef.name, spec.proxySecretRef.name, spec.verify.secretRef.name]
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: git-repository}
spec:
  target: {apiVersion: source.toolkit.fluxcd.io/*, kind: GitRepository}
  dependencies:
    references:
      - kind: Secret
        name: [spec.secretRef.name, spec.proxySecretRef.name, spec.verify.secretRef.name]
  status:
    generations: true
    fields: {conditions: conditions, artifact: last, observedIgnore: none, observedRecurseSubmodules: none}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: source}
spec:
  target: {apiVersion: source.toolkit.fluxcd.io/*, kind: [OCIRepository, Bucket, HelmRepository]}
  status:
    generations: true
    fields: {conditions: conditions, artifact: last, url: text, observedIgnore: none}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: helm-chart}
spec:
  target: {apiVersion: source.toolkit.fluxcd.io/*, kind: HelmChart}
  status:
    generations: true
    fields:
      {conditions: conditions, artifact: last, url: text, observedChartName: text, observedSourceArtifactRevision: text}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: kustomization}
spec:
  target: {apiVersion: kustomize.toolkit.fluxcd.io/*, kind: Kustomization}
  status:
    generations: true
    fields: {conditions: conditions, lastAppliedRevision: text, lastAttemptedRevision: text}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: helm-release}
spec:
  target: {apiVersion: helm.toolkit.fluxcd.io/*, kind: HelmRelease}
  status:
    generations: true
    fields:
      conditions: conditions
      helmChart: last
      lastAppliedRevision: last
      lastAttemptedRevision: last
      lastAttemptedValuesChecksum: last
      lastReleaseRevision: last
      failures: merge
      installFailures: merge
      upgradeFailures: merge
