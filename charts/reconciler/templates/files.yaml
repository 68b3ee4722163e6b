{{- if not .Values.apiToken.existingSecret }}
---
# The first pod fills this in. A token made by the template would change at each render that has no `lookup`.
apiVersion: v1
kind: Secret
{{ include "reconciler.metadata" (list . "-token") }}
  annotations: {{- include "reconciler.held" . | nindent 4 }}
type: Opaque
{{- end }}
{{- with .Values.config.documents }}
---
apiVersion: v1
kind: ConfigMap
{{ include "reconciler.metadata" (list $ "-config") }}
  annotations: {{- include "reconciler.held" $ | nindent 4 }}
data:
  chart-values.yaml: |
    {{- range . }}
    ---
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- with .Values.git.caBundle }}
---
apiVersion: v1
kind: ConfigMap
{{ include "reconciler.metadata" (list $ "-ca") }}
  annotations: {{- include "reconciler.held" $ | nindent 4 }}
data:
  ca.crt: {{ toJson . }}
{{- end }}
