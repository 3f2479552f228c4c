"""The driver, a handler for each state, and the prompts."""
