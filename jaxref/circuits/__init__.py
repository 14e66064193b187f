"""Which parts of a model account for an answer: `attribute` splits a logit, and `patch` sweeps a site."""
