"""Ready-made tools. All are idempotent: they only read, so they are retried, and rerun after a crash."""

from .ask_user import ask_user
from .calculator import calculator
from .folder_search import folder_search
from .sql_database import sql_database
from .web_search import search, web_search

__all__ = ["ask_user", "calculator", "folder_search", "search", "sql_database", "web_search"]
