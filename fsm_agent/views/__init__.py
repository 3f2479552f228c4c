"""Ways to look at runs. They read the store and never drive a run."""
