apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: certificate}
spec:
  target: {apiVersion: cert-manager.io/*, kind: Certificate}
  health:
    - {status: Progressing, condition: Issuing}
    - {status: Healthy, condition: Ready}
    - {status: Degraded, condition: Issuing=False}
    # These start an issuance, which is a moment away. If that fails, Issuing becomes false.
    - status: Progressing
      condition: Ready=False
      reason: [DoesNotExist, MissingData, SecretMismatch, IncorrectIssuer, RequestChanged]
    - {status: Degraded, condition: Ready=False}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: issuer}
spec:
  target: {apiVersion: cert-manager.io/*, kind: [Issuer, ClusterIssuer, CertificateRequest]}
  health:
    - {status: Healthy, condition: Ready}
    - {status: Progressing, condition: Ready=False, reason: Pending}
    - {status: Degraded, condition: Ready=False}
