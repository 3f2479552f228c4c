"""The journal, its owners and its inbox, on SQLite or PostgreSQL."""
