"""The `fsm-agent` command."""

from fsm_agent.cli import decisions, driving, housekeeping, looking, servers
from fsm_agent.cli.common import main

__all__ = ["decisions", "driving", "housekeeping", "looking", "main", "servers"]
