"""`eval` and the lm-eval adapter: a corpus, scored."""
