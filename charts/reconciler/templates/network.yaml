{{- $name := include "reconciler.name" . }}
apiVersion: v1
kind: Service
{{ include "reconciler.metadata" (list . "") }}
spec:
  selector: {{- include "reconciler.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: v1
kind: Service
{{ include "reconciler.metadata" (list . "-pods") }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "reconciler.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- with .Values.webhook.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "reconciler.metadata" (list $ "-webhook") }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /webhook
            pathType: Exact
            backend:
              service: {name: {{ $name }}, port: {name: http}}
{{- end }}
{{- end }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "reconciler.metadata" (list $ "") }}
spec:
  podSelector:
    matchLabels: {{- include "reconciler.selector" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  {{- with .from }}{{/* A rule with no peers would let everybody in. */}}
  ingress:
    - from: {{ toJson . }}
      ports: [{port: http}]
  {{- end }}
  {{- with .egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
