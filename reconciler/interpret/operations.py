"""What an interpreter can be asked. The command line lists these without loading the interpreters."""

OPERATIONS = (
    "health",
    "replicas",
    "components",
    "revise",
    "retain",
    "dependencies",
    "status",
    "aggregate",
    "holdsData",
)
