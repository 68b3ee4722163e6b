{{/* Options are written as --flag=value, so that no value is read as a flag. */}}
{{- define "reconciler.arguments" -}}
{{- $v := .Values }}
{{- $options := dict
  "listen" (eq $v.listenHost "::" | ternary "[::]:8080" "0.0.0.0:8080")
  "name" $v.name "format" $v.format "branch" $v.branch "revision" $v.revision "config" $v.config.repo
  "interval" $v.interval "resync" $v.resync "log-format" $v.logFormat "log-level" $v.logLevel
  "home" (empty $v.pull.cluster | ternary .Release.Namespace $v.pull.homeNamespace)
  "instance" ($v.instance | default (include "reconciler.name" .))
  "shard-label" $v.shardLabel "pull" $v.pull.cluster }}
{{- if include "reconciler.mountsConfig" . }}
{{- $_ := set $options "config" "/etc/reconciler/config" }}
{{- end }}

{{- /* A configuration that declares Clusters confines each of them itself. */}}
{{- $declared := or $v.config.repo $v.config.existingConfigMap $v.config.existingSecret }}
{{- range $v.config.documents }}{{ $declared = or $declared (eq .kind "Cluster") }}{{ end }}
{{- if and (eq $v.rbac.scope "namespace") (not $declared) }}
{{- $_ := set $options "namespace" (include "reconciler.confinedTo" .) }}
{{- end }}

{{- range $flag, $file := dict
  "git-secret" (and $v.git.existingSecret "git")
  "ca-file" (and $v.git.caBundle "ca/ca.crt")
  "age-key-file" (and $v.sops.existingSecret "sops/age.agekey")
  "webhook-secret-file" (and $v.webhook.existingSecret "webhook/token")
  "read-token-file" (and (or $v.apiToken.readOnly (not $v.apiToken.existingSecret)) "token/read-token")
  "home-kubeconfig" (and $v.pull.homeSecret "home/kubeconfig") }}
{{- with $file }}{{ $_ := set $options $flag (print "/etc/reconciler/" .) }}{{ end }}
{{- end }}

{{- $arguments := compact (list "run" $v.repo) }}
{{- range $flag, $value := $options }}
{{- with $value }}{{ $arguments = append $arguments (printf "--%s=%s" $flag .) }}{{ end }}
{{- end }}
{{- range $v.paths }}{{ $arguments = append $arguments (print "--path=" .) }}{{ end }}
{{- range $key, $value := $v.clusterLabels }}{{ $arguments = append $arguments (printf "--label=%s=%s" $key $value) }}{{ end }}
{{- if gt (int $v.shards) 1 }}
{{- $arguments = concat $arguments (list (printf "--shards=%d" (int $v.shards)) "--shard=$(POD_NAME)") }}
{{- end }}
{{- concat $arguments $v.extraArgs | toYaml }}
{{- end }}
