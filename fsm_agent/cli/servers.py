"""Commands that serve until they are stopped, and the copy to a server."""
