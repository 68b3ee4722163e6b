apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: kafka}
spec:
  target:
    apiVersion: kafka.strimzi.io/*
    kind: [Kafka, KafkaBridge, KafkaConnect, KafkaConnector, KafkaMirrorMaker2, KafkaTopic, KafkaUser]
  health:
    - {status: Suspended, condition: ReconciliationPaused}
    - {status: Healthy, condition: Ready}
    - {status: Progressing, condition: NotReady, reason: Creating}
    - {status: Degraded, condition: NotReady}
    - {status: Degraded, condition: Ready=False}
