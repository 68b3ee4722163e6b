"""Which of the configuration's Secrets are the daemon's own, and so never reach a repository."""

from collections.abc import Iterator

from reconciler.api.config import Configuration, Ref

GLOBAL_WEBHOOK_SECRET = "gitjob-webhook"
_PUBLIC_KEYS = {"username", "known_hosts", "cacerts", "allowed_signers", "azure-username"}
_SHORTEST_CREDENTIAL = 8


def own_secrets(config: Configuration) -> set[Ref]:
    defaults = {ref for ref in config.secrets if ref[1] in ("gitcredential", GLOBAL_WEBHOOK_SECRET)}
    return defaults | (set(_named(config)) & config.secrets.keys())


def credential_values(config: Configuration) -> set[bytes]:
    values = (pair for ref in own_secrets(config) for pair in config.secrets[ref].values.items())
    return {
        value.strip()
        for key, value in values
        if key not in _PUBLIC_KEYS and len(value) >= _SHORTEST_CREDENTIAL
    }


def _named(config: Configuration) -> Iterator[Ref]:
    for repo in config.repos.values():
        spec = repo.spec
        names = [
            spec.client_secret_name,
            spec.webhook_secret,
            spec.helm_secret_name,
            spec.helm_secret_name_for_paths,
        ]
        names += [
            reference.secret_name
            for reference in (spec.verify, spec.decryption, spec.prometheus)
            if reference
        ]
        yield from ((repo.workspace, name) for name in names)
    yield from ((each.workspace, each.spec.secret_name) for each in config.notifications.values())
    for rule in config.rules.values():
        yield from ((rule.workspace, advisor.rules.secret_name) for advisor in rule.spec.advisors)
    for limits in config.restrictions.values():
        names = [limits.default_client_secret_name, *limits.allowed_client_secret_names]
        yield from ((limits.workspace, name) for name in names)
    for cluster in config.clusters.values():
        yield cluster.spec.kube_config_secret_namespace or cluster.workspace, cluster.spec.kube_config_secret
